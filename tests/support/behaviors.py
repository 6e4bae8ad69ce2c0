"""Small behaviors, each with a model of random weights."""

import numpy as np

from policy_broker_client.spec import ActionSpec
from support.graphs import write_mlp
from support.oracle import Oracle

BALL, GRID, MEMORY = "Ball?team=0", "Grid?team=1", "Memory?team=0"
ACTIONS = {BALL: ActionSpec(2), GRID: ActionSpec(0, (3, 2)), MEMORY: ActionSpec(2, (3,))}


def write_ball(path, seed=0, size=4):
    write_mlp(path, sensors=((size,),), continuous=2, seed=seed)


def write_memory(path, seed=0):
    write_mlp(path, sensors=((4,),), continuous=2, branches=(3,), memory=8, seed=seed)


def write_models(folder):
    write_ball(folder / "Ball.onnx")
    write_memory(folder / "Memory.onnx")
    write_mlp(folder / "Grid.onnx", sensors=((4,),), continuous=0, branches=(3, 2))
    write_mlp(folder / "Wide.onnx", sensors=((65_536,),), continuous=2)
    write_mlp(folder / "Camera.onnx", sensors=((3, 180, 320),), continuous=2)
    return folder


def point(seed):
    return np.random.default_rng(seed).normal(size=4).astype(np.float32)


def episode(model, *observations, allowed=None):
    """What ONNX Runtime does at each step of one agent's episode."""
    oracle, memory, actions = Oracle(model), [None], []
    for values in observations:
        continuous, discrete, memory = oracle.act([values[None]], allowed and np.array([allowed], bool), memory)
        actions.append([*continuous[0].tolist(), *discrete[0].tolist()])
    return actions


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
