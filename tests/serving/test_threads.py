import threading
from concurrent.futures import Future

from policy_broker_client import threads
from policy_broker_client.addresses import peer_name
from policy_broker_client.threads import CallThreads
from support.broker import eventually


def submit(pool, function, *arguments):
    future = Future()
    pool.submit(lambda: future.set_result(function(*arguments)))
    return future


def test_calls_past_the_limit_wait_their_turn_and_idle_threads_end(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.05)
    pool, together = CallThreads(4), threading.Barrier(4, timeout=30)

    def call():
        together.wait()
        return threading.current_thread()

    for _ in range(2):
        used = {future.result(30) for future in [submit(pool, call) for _ in range(12)]}
        assert len(used) == 4
        eventually(lambda used=used: submit(pool, int).result(30) == 0 and sum(t.is_alive() for t in used) == 1)


def test_a_call_waits_when_the_system_allows_no_more_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool, release = CallThreads(4), threading.Event()
    submit(pool, release.wait)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    waiting = submit(pool, str, 7)
    release.set()
    assert waiting.result(30) == "7"


def test_a_peer_is_spelt_as_grpc_spells_it_on_any_system():
    assert {peer_name(host, 5) for host in ("127.0.0.1", "::ffff:127.0.0.1", "::127.0.0.1")} == {"ipv4:127.0.0.1:5"}
    assert peer_name("::1", 5) == "ipv6:%5B::1%5D:5"
    assert peer_name("2001:db8::7", 5) == "ipv6:%5B2001:db8::7%5D:5"


def test_a_call_does_not_wait_for_a_crowd_that_is_stuck():
    pool, release = CallThreads(1000), threading.Event()
    stuck = [submit(pool, release.wait) for _ in range(2 * threads.BUSY_THREADS)]
    assert [submit(pool, str, number).result(30) for number in range(3)] == ["0", "1", "2"]
    release.set()
    assert all(future.result(30) for future in stuck)
