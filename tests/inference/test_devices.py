"""What another device needs of a model, as far as a machine without a GPU can show it."""

import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from policy_broker.compiler.loading import load_model
from policy_broker.inference.batch import Fault
from policy_broker.inference.interface import DeviceLostError
from support.graphs import Graph, mlp
from support.policies import bind, make_batch, with_keys

TABLE = np.eye(3, dtype=np.float32)
INDICES = make_batch([np.array([[2, 0, 0], [3, 0, 0], [-4, 0, 0], [0, 0, 0]], np.float32)])


class MetaDevice(TorchFunctionMode):
    """Lets results leave the meta device, as zeros. Once broken, it fails as CUDA does after a device-side assert."""

    is_broken = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if args and getattr(args[0], "is_meta", False):
            if self.is_broken:
                raise torch.AcceleratorError("CUDA error: device-side assert triggered\nAdvice on debugging")
            if function is torch.Tensor.cpu:
                return torch.zeros_like(args[0], device="cpu")
        return function(*args, **(kwargs or {}))


def archive(path, function):
    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.tensor(TABLE))

        def forward(self, obs_0):
            return {"continuous_actions": function(obs_0, obs_0[:, :1].long(), self.table).flatten(1).float()}

    exported = torch.export.export(Policy(), (torch.ones(2, 3),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(exported, path)
    return path


def assert_checked_first(model):
    """The message is the broker's own, so Torch's kernel never saw the index."""
    decisions = bind(model).run(INDICES)
    assert decisions.faults.tolist() == [0, Fault.MODEL_ERROR, Fault.MODEL_ERROR, 0]
    assert decisions.explain(1).endswith("index out of range for an axis of length 3")


ONNX_LOOKUPS = {
    "Gather": lambda g, x, index: g.Gather(TABLE, index),
    "GatherElements": lambda g, x, index: g.GatherElements(x, index, axis=1),
    "GatherND": lambda g, x, index: g.GatherND(x, index, batch_dims=1),
    "ScatterElements": lambda g, x, index: g.ScatterElements(x, index, g.Cast(index, to=1), axis=1),
    "ScatterND": lambda g, x, index: g.Add(x, g.ScatterND(TABLE[0], index, g.ReduceMax(x, axes=[1], keepdims=0))),
}


@pytest.mark.parametrize("op", ONNX_LOOKUPS)
def test_an_index_is_checked_before_the_lookup(op, load):
    graph = Graph()
    x = graph.input("obs_0", 3)
    graph.output("continuous_actions", ONNX_LOOKUPS[op](graph, x, graph.Cast(graph.Slice(x, [0], [1], [1]), to=7)))
    assert_checked_first(load(graph))


ARCHIVE_LOOKUPS = {
    "embedding": lambda x, index, table: functional.embedding(index, table),
    "subscript": lambda x, index, table: table[:2][:, index[:, 0]].T,
    "gather": lambda x, index, table: x.gather(-1, index),
    "scatter_": lambda x, index, table: x.clone().scatter_(1, index, 1.0),
    "index_select": lambda x, index, table: table.index_select(0, index[:, 0]),
    "index_put": lambda x, index, table: x.index_put((torch.arange(x.shape[0]), index[:, 0]), table[0, 0]),
    "take": lambda x, index, table: table[0].take(index),
    "index_fill": lambda x, index, table: x + table[0].index_fill(0, index[:, 0], 1.0),
    "one_hot": lambda x, index, table: functional.one_hot(index, 3),
    "inside no_grad": torch.no_grad()(lambda x, index, table: table[index] + 1),
}


@pytest.mark.parametrize("name", ARCHIVE_LOOKUPS)
@torch.enable_grad()  # an error inside no_grad leaves gradients off
def test_an_archives_index_is_checked_before_the_lookup(name, tmp_path):
    assert_checked_first(load_model(archive(tmp_path / "model.pt2", ARCHIVE_LOOKUPS[name]), allow_pt2=True))


def test_an_archives_rarer_lookups_run_on_the_cpu(tmp_path):
    path = archive(
        tmp_path / "model.pt2", lambda x, i, _: x + functional.nll_loss(x, i[:, 0], reduction="none")[:, None]
    )
    assert bind(load_model(path, allow_pt2=True)).run(INDICES).faults.astype(bool).tolist() == [0, 1, 1, 0]
    copied = []

    class Copies(MetaDevice):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "nll_loss" in function.__name__:
                copied.append(args[1].device.type)
            return super().__torch_function__(function, types, args, kwargs)

    with Copies():
        load_model(path, allow_pt2=True, device="meta")
    assert set(copied) == {"cpu"}


def test_a_broken_device_is_told_from_a_broken_model(load):
    with MetaDevice() as device:
        policy = bind(load(mlp(), device="meta"), deterministic=False)
        batch = with_keys(make_batch([np.zeros((4, 8), np.float32)]))
        assert policy.run(batch).faults is None
        device.is_broken = True
        with pytest.raises(DeviceLostError, match=r"meta no longer works: CUDA error: device-side assert triggered$"):
            policy.run(batch)
        with pytest.raises(DeviceLostError):
            load(mlp(), device="meta")


@pytest.fixture(scope="module")
def with_devices(tmp_path_factory):
    def function(x, _, table):
        with torch.no_grad():
            ramp = torch.arange(3) + torch.randn_like(x)
        return x.to("cpu", torch.float64) + ramp + torch.ones(3) * torch.tensor([1, 2, 3]) + table[0]

    return archive(tmp_path_factory.mktemp("archive") / "model.pt2", function)


def test_an_archive_makes_its_tensors_on_the_device_that_it_runs_on(with_devices):
    with MetaDevice():
        assert bind(load_model(with_devices, allow_pt2=True, device="meta")).run(INDICES).faults is None


def test_an_archive_that_names_a_gpu_runs_on_the_cpu(with_devices, tmp_path):
    with zipfile.ZipFile(with_devices) as source, zipfile.ZipFile(tmp_path / "model.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(
                name, re.sub(rb'"type": "cpu", "index": null', b'"type": "cuda", "index": 0', source.read(name))
            )
    assert b'"cuda"' in (tmp_path / "model.pt2").read_bytes()
    decisions = bind(load_model(tmp_path / "model.pt2", allow_pt2=True)).run(INDICES)
    np.testing.assert_array_equal(decisions.continuous, INDICES.vectors + np.array([2, 3, 5]))


READ_ONLY = """
import errno, os, pathlib, sys

def refuse_writes(event, arguments):
    if event == "os.mkdir" or event == "open" and arguments[2] & os.O_CREAT:
        raise OSError(errno.EROFS, "Read-only file system")

os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
sys.addaudithook(refuse_writes)
from policy_broker.compiler.loading import load_model
print(load_model(pathlib.Path(sys.argv[1]), allow_pt2=True).facts.actions)
"""


def test_an_archive_loads_where_nothing_can_be_written(with_devices):
    result = subprocess.run(
        [sys.executable, "-B", "-c", READ_ONLY, with_devices], capture_output=True, text=True, check=False
    )
    assert result.stdout == "3 continuous\n", result.stderr
