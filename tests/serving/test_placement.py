import os
import sys

import psutil
import pytest

from policy_broker.process.placement import choose_core
from support.behaviors import ACTIONS, BALL, point
from support.broker import RunningBroker, eventually
from support.playing import connect, decide, record


def test_a_worker_moves_only_to_a_much_quieter_core_and_not_at_every_look():
    assert choose_core(0, {0: 0.1, 1: 0.0}, chance=0) == 0
    assert choose_core(0, {0: 0.5, 1: 1.0}, chance=0) == 0
    assert choose_core(0, {0: 0.5, 1: 0.1, 2: 0.0}, chance=0) == 2
    assert choose_core(0, {0: 0.5, 1: 0.0}, chance=0.9) == 0


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores")
@pytest.mark.parametrize("pin_cores", [True, False])
def test_all_threads_but_the_model_loader_share_a_core(models, pin_cores):
    def is_placed():
        places = [os.sched_getaffinity(thread.id) for thread in psutil.Process(broker.process.pid).threads()]
        confined = [tuple(place) for place in places if len(place) == 1]
        return (len(confined), len(set(confined))) == ((len(places) - 1, 1) if pin_cores else (0, 0))

    with (
        RunningBroker("--models", models, config={"pin_cores": pin_cores}) as broker,
        connect(broker, ACTIONS) as player,
    ):
        decide(player, BALL, record(0, point(0)))
        assert eventually(is_placed)
