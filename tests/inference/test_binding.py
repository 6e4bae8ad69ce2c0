import numpy as np
import pytest

from policy_broker.inference.interface import SpecMismatchError
from policy_broker_client.spec import ActionSpec, BehaviorSpec
from support.graphs import Graph, mlp
from support.policies import make_batch, random_observations


def echo(**inputs):
    """Gives back its inputs, flattened and side by side."""
    graph = Graph()
    flat = [graph.Flatten(graph.input(name, *shape)) for name, shape in inputs.items()]
    graph.output("continuous_actions", graph.Concat(*flat, axis=1))
    return graph


def bind(model, *sensors, actions=None, **options):
    return model.bind(BehaviorSpec(sensors, actions), **{"deterministic": True, **options})


IMAGE = (3, 2, 2)


@pytest.mark.parametrize(
    ("inputs", "sensors", "order"),
    [
        ({"obs_0": IMAGE, "obs_1": (2,)}, [IMAGE, (2,)], [0, 1]),
        ({"obs_0": (2,), "obs_2": IMAGE, "obs_4": (1,)}, [(2,), (5,), IMAGE, (2, 2), (1,)], [0, 2, 4]),
        ({"obs_0": (2,)}, [(0,), (2,), (0, 4)], [1]),
        ({"obs_0": (0,), "obs_1": (2,), "obs_2": (0, 3)}, [(2,)], [0]),
        ({"obs_0": (0,), "obs_1": (2,)}, [(0,), (2,)], [1]),
        ({"vector_observation": (3,), "visual_observation_0": IMAGE}, [(1,), IMAGE, (2,)], [0, 2, 1]),
        ({"visual_observation_0": IMAGE, "visual_observation_1": IMAGE}, [IMAGE, (0,), IMAGE], [0, 2]),
        (
            {"vector_observation": (3,), "visual_observation_0": IMAGE, "obs_1": (2, 2)},
            [(3,), (2, 2), IMAGE],
            [0, 2, 1],
        ),
    ],
)
def test_each_input_gets_its_sensor(inputs, sensors, order, load):
    model = load(echo(**inputs))
    observations = random_observations(np.random.default_rng(0), sensors, 3)
    expected = np.hstack([observations[place].reshape(3, -1) for place in order])
    np.testing.assert_array_equal(bind(model, *sensors).run(make_batch(observations)).continuous, expected)

    tensors = dict(zip(inputs, random_observations(np.random.default_rng(1), inputs.values(), 3), strict=True))
    spec, batch = model.read_tensors(tensors)
    expected = np.hstack([tensor.reshape(3, -1) for tensor in tensors.values()])
    np.testing.assert_array_equal(model.bind(spec, deterministic=True).run(batch).continuous, expected)


@pytest.mark.parametrize(
    ("inputs", "sensors", "message"),
    [
        ({"obs_0": (3, 18, 32)}, [(3, 32, 18)], "obs_0: the model takes [3, 18, 32], but the sensor gives [3, 32, 18]"),
        ({"obs_0": (2,), "obs_1": (3,)}, [(3,), (2,)], "obs_0: the model takes [2], but the sensor gives [3]"),
        ({"obs_0": (2,), "obs_1": (3,)}, [(2,)], "obs_1: the model takes [3], but no sensor is left for it among [2]"),
        ({"obs_0": (2,)}, [(2,), (4,)], "obs_1: the model has no input for this sensor, which gives [4]"),
        (
            {"vector_observation": (3,)},
            [(2,), (2,)],
            "vector_observation: the model takes [3], but the vector sensors give [4]",
        ),
        ({"vector_observation": (3,)}, [(3,), IMAGE], "no input for this sensor, which gives [3, 2, 2]"),
        ({"visual_observation_0": IMAGE}, [(1, 2, 2)], "visual_observation_0: the model takes [3, 2, 2]"),
    ],
)
def test_a_misfit_names_the_tensor_and_both_shapes(inputs, sensors, message, load):
    with pytest.raises(SpecMismatchError) as raised:
        bind(load(echo(**inputs)), *sensors)
    assert message in str(raised.value)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("actions", "tensor"),
    [(ActionSpec(1, (3, 2)), "continuous"), (ActionSpec(2, (2, 3)), "discrete"), (ActionSpec(2), "discrete")],
)
def test_other_actions_are_a_misfit(version, actions, tensor, load):
    with pytest.raises(SpecMismatchError) as raised:
        bind(load(mlp(branches=(3, 2), version=version)), (8,), actions=actions)
    expected = f"{tensor}_actions: the model gives 2 continuous and branches [3, 2], but the behavior takes {actions}"
    assert str(raised.value) == expected


def test_callers_whose_batches_can_be_joined_share_a_policy(load):
    model = load(echo(vector_observation=(4,)))
    policy = bind(model, (4,))
    assert bind(model, (1,), (3,), actions=ActionSpec(4)) is policy
    assert bind(model, (4,), deterministic=False) is not policy
    assert bind(model, (4,), (0, 2)) is not policy


def test_an_unknown_extra_is_a_misfit(load):
    with pytest.raises(SpecMismatchError, match=r"'q_value'.*offers \['log_prob', 'mean', 'std'\]"):
        bind(load(mlp()), (8,), extras=frozenset({"q_value"}))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "obs_0: the model takes [8] for each agent, but the tensor is missing"),
        ({"obs_0": np.zeros(8)}, "obs_0: the model takes [8, 8], but the tensor is [8]"),
        ({"obs_0": np.zeros((0, 8))}, "but the tensor is [0, 8]"),
        ({"obs_0": np.zeros(())}, "but the tensor is []"),
        ({"obs_0": np.full((1, 8), "a")}, "obs_0: the model takes numbers"),
        ({"obs_0": np.zeros((2, 8)), "obs_1": np.zeros((2, 1))}, "'obs_1': the model has no such input"),
        ({"obs_0": np.zeros((2, 8)), "action_masks": np.ones((1, 3))}, "action_masks: the model takes [2, 3]"),
        ({"obs_0": np.zeros((2, 8)), "recurrent_in": np.ones((2, 5))}, "recurrent_in: the model takes [2, 4]"),
    ],
)
def test_named_tensors_that_do_not_fit(tensors, message, load):
    with pytest.raises(SpecMismatchError) as raised:
        load(mlp(branches=(3,), memory=4)).read_tensors(tensors)
    assert message in str(raised.value)


def test_named_masks_and_memory_are_optional(load):
    model, observations = load(mlp(branches=(3,), memory=4)), {"obs_0": np.zeros((1, 8))}
    batch = model.read_tensors(observations)[1]
    assert (batch.allowed, batch.memory.tolist()) == (None, [[0, 0, 0, 0]])
    batch = model.read_tensors(
        observations | {"action_masks": np.array([[1, 0, 1]]), "recurrent_in": np.ones((1, 1, 4))}
    )[1]
    assert (batch.allowed.tolist(), batch.memory.tolist()) == ([[True, False, True]], [[1, 1, 1, 1]])
