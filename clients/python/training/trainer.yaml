default_settings:
  trainer_type: ppo
  hyperparameters:
    batch_size: 256
    buffer_size: 2048
    learning_rate: 0.003
    beta: 0.001
    num_epoch: 4
  network_settings:
    hidden_units: 32
    num_layers: 2
  reward_signals:
    extrinsic:
      gamma: 0.95
  time_horizon: 32
  summary_freq: 10000

behaviors:
  Balance:
    max_steps: 80000
    network_settings:
      normalize: true
  MaskedGrid:
    max_steps: 80000
  Corridor:
    max_steps: 80000
    network_settings:
      num_layers: 1
      memory:
        memory_size: 32
        sequence_length: 8

env_settings:
  seed: 1

torch_settings:
  device: cpu
