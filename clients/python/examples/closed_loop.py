"""Records a poor policy, trains a better one from the recording, and swaps it in while the player keeps running."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import torch
import typer
from gymnasium import spaces
from prometheus_client.parser import text_string_to_metric_families
from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step

from policy_broker_client.export import export_policy
from policy_broker_client.recordings import Recording
from policy_broker_client.recordings.to_tianshou import replay_buffer

SCENE = "MaskedGrid"
OBSERVATIONS, ACTIONS = spaces.Box(-1, 1, (4,)), spaces.Discrete(4)
EPISODES = 800


def main(port: int = 5004, metrics_port: int = 9504, seed: int = 0) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model, recording = Path(folder, "models", f"{SCENE}.onnx"), Path(folder, "recording")
        # An untrained policy that samples its actions: it wanders, which is what a learner needs to see.
        export_policy(DiscreteActorPolicy(actor=network(), observation_space=OBSERVATIONS, action_space=ACTIONS), model)
        serving = "--models", model.parent, "--record", recording, "--port", port, "--metrics-port", metrics_port
        playing = "--to", f"localhost:{port}", "--scene", SCENE, "--agents", 64, "--rate", 150, "--wait", 120
        with running("serve", *serving, "--seed", seed), running("play", *playing) as player:
            poor = report_return(metrics_port, player)
            export_policy(train(Recording(recording)), model)  # The broker notices the new file.
            report_return(metrics_port, player, other_than=poor)


def network() -> Net:
    return Net(state_shape=(4,), action_shape=4, hidden_sizes=[64, 64])


def train(recording: Recording) -> DQN[DiscreteQLearningPolicy[Net]]:
    buffer = replay_buffer(recording.episodes(SCENE), masks=True)
    policy = DiscreteQLearningPolicy(model=network(), observation_space=OBSERVATIONS, action_space=ACTIONS)
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), gamma=0.8, target_update_freq=50)
    with policy_within_training_step(policy):
        losses = [dqn.update(buffer, sample_size=256).get_loss_stats_dict()["loss"] for _ in range(1000)]
    print(f"Trained on {len(buffer):,} recorded steps, to a loss of {np.mean(losses[-50:]):.4f}")
    return dqn


def report_return(metrics_port: int, player: subprocess.Popen[bytes], other_than: str = "") -> str:
    """Waits until a model has played enough episodes, prints its mean return as Prometheus sees it, and names it."""
    while player.poll() is None:
        time.sleep(0.25)
        with suppress(ConnectionError), closing(HTTPConnection("localhost", metrics_port)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
            values = {(s.name, s.labels.get("model", "")): s.value for family in families for s in family.samples}
            for (name, model), count in values.items():
                if name == "policy_broker_episode_return_count" and model != other_than and count >= EPISODES:
                    mean = values["policy_broker_episode_return_sum", model] / count
                    joins = values["policy_broker_players_joined_total", ""]
                    print(f"{model}: mean return {mean:.2f} over {count:,.0f} episodes; players joined: {joins:.0f}")
                    return model
    sys.exit("The player stopped.")


@contextmanager
def running(*arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    """`policy-broker ARGUMENTS`, until the block ends."""
    command = [sys.executable, "-m", "policy_broker", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


if __name__ == "__main__":
    typer.run(main)
