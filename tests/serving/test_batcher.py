import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from policy_broker.inference.batch import Batch, Decisions
from policy_broker.inference.batcher import Batcher
from support.broker import eventually


class Doubler:
    """Fails on a negative input, and can be held inside a run."""

    def __init__(self):
        self.may_run = threading.Event()
        self.may_run.set()
        self.runs = []

    def run(self, batch):
        self.runs.append(len(batch))
        self.may_run.wait()
        if (batch.vectors < 0).any():
            raise ValueError("negative")
        return Decisions(batch.vectors[:, :1] * 2, np.empty((len(batch), 0), np.int64))


def batch_of(value, rows=1, width=1):
    return Batch(np.full((rows, width), value, np.float32), [])


@pytest.fixture
def batcher():
    return Batcher(Doubler(), lambda rows, seconds: None)


def test_what_arrives_during_one_run_forms_the_next(batcher):
    batcher.policy.may_run.clear()
    with ThreadPoolExecutor(6) as pool:
        first = pool.submit(batcher.wait, batcher.submit(batch_of(0)))
        eventually(lambda: batcher.policy.runs)
        later = [pool.submit(batcher.wait, batcher.submit(batch_of(rows, rows))) for rows in range(1, 6)]
        batcher.policy.may_run.set()
    assert batcher.policy.runs == [1, 15]
    assert [each.result().continuous.ravel().tolist() for each in (first, *later)] == [
        [2 * rows] * max(rows, 1) for rows in range(6)
    ]


def test_a_failure_reaches_only_the_caller_that_caused_it(batcher):
    good, bad = batcher.submit(batch_of(1)), batcher.submit(batch_of(-1))
    with pytest.raises(ValueError, match="negative"):
        batcher.wait(bad)
    assert batcher.wait(good).continuous.tolist() == [[2]]


def test_a_failure_after_the_run_strands_nobody():
    batcher = Batcher(Doubler(), lambda rows, seconds: 1 / (rows - 2))
    first, second = batcher.submit(batch_of(1)), batcher.submit(batch_of(2))
    assert [batcher.wait(job).continuous.item() for job in (first, second)] == [2, 4]


@pytest.mark.parametrize("width", [1, 50_000])
def test_many_threads_each_get_their_own_answers(batcher, width):
    def call(value):
        return batcher.wait(batcher.submit(batch_of(value, width=width))).continuous.item()

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(call, range(3000))) == list(range(0, 6000, 2))
    assert sum(batcher.policy.runs) == 3000
