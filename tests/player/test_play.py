"""`policy-broker play` as a user runs it, against a scripted server."""

import io
import signal
import socket
import subprocess
import sys
import threading

import grpc
import pytest
from rich.console import Console

from policy_broker_client.demonstrations import read_demo
from policy_broker_client.player import run
from policy_broker_client.player.agent_groups import Replay
from policy_broker_client.player.link import PlayerError
from policy_broker_client.player.scenes import Balance
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire import side_channels as wire
from support.broker import COMMAND, environment, eventually, run_cli


def play(server, console=None, stop=None, **changes):
    options = run.PlayOptions(**{"address": server.address, "scenes": [Balance], "rate": 0} | changes)
    return run.play(options, stop=stop, console=console or Console(file=io.StringIO()))


def assert_one_line(result, text):
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert text in result.stderr


def test_a_recording_loops_under_a_new_name_and_the_token_is_sent(server, demo_bytes, tmp_path):
    demo = tmp_path / "walk.demo"
    demo.write_bytes(demo_bytes())
    flags = ["--to", server.address, "--demo", demo, "--behavior", "[bold]Maze", "--agents", 2, "--steps", 4]
    result = run_cli("play", *flags, env={"POLICY_BROKER_TOKEN": "sesame\n"})
    assert (result.returncode, result.stderr) == (0, "")
    assert ["[bold]Maze", "8", "4", "-", "-", "-"] in map(str.split, result.stdout.splitlines())
    assert {metadata["authorization"] for metadata in server.metadata} == {"Bearer sesame"}
    steps = [request.unity_output.rl_output.agentInfos for request in server.requests[2:-1]]
    assert {key for step in steps for key in step} == {"[bold]Maze?team=3"}
    seen = [
        [(r.done, r.observations[0].float_data.data[2]) for r in step["[bold]Maze?team=3"].value if r.id == 1]
        for step in steps
    ]
    assert seen == [[(False, 0)], [(False, 1)], [(True, 2), (False, 3)], [(True, 3), (False, 0)]]


@pytest.mark.parametrize(("file", "version"), [("ExpertGridWorld", "2.0.1"), ("testhybridvis", "4.0.0")])
def test_a_replay_claims_a_package_with_the_recordings_image_layout(corpus, file, version):
    assert Replay(read_demo(corpus / "demos" / f"{file}.demo"), file).package_version() == version


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_with_goodbyes_and_a_summary(server, interrupt):
    command = [*COMMAND, "play", "--to", server.address, "--scene", "balance", "--players", "2"]
    # A shell's background job inherits an ignored SIGINT.
    with subprocess.Popen(
        command,
        env=environment(),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            eventually(lambda: len(server.requests) > 200)  # by then both players have started
            process.send_signal(interrupt)
            output, _ = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 0
    assert "Random play" in output
    assert [request.header.status for request in server.requests].count(400) == 2


def test_nobody_listening_is_one_line():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert_one_line(run_cli("play", "--to", f"127.0.0.1:{reserved.getsockname()[1]}"), "nothing listens there")


def test_a_refusal_is_one_line(server):
    server.script.append(lambda context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "a token is needed"))
    assert_one_line(run_cli("play", "--to", server.address, "--players", 3), "refused the player: a token is needed")


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--to", "5004"], "HOST:PORT"),
        (["--scene", "Walker"], "choose from Balance, MaskedGrid, Corridor"),
        (["--behavior", "Walker"], "needs --demo"),
        (["--demo", __file__], "not a .demo file"),
    ],
)
def test_a_mistake_is_one_line(server, flags, text):
    assert_one_line(run_cli("play", "--to", server.address, *flags), text)


def test_the_same_seed_plays_the_same_game(server):
    def requests(**options):
        server.requests.clear()
        play(server, steps=30, **options)
        return list(server.requests)

    assert requests(seed=1) == requests(seed=1) != requests(seed=2)
    from_server = requests()
    server.script.append(server.welcome(seed=-3))
    assert requests() != from_server == requests()


def test_the_servers_parameters_reach_the_scene_and_its_baseline(server):
    usual = play(server, steps=1)["Balance"].random_return
    server.script += [server.welcome(), server.reply(side_channel=wire.parameter_frame("gravity", 0.1))]
    assert play(server, steps=1)["Balance"].random_return > usual + 0.5


def test_the_rate_bounds_the_steps(server):
    assert 0 < play(server, seconds=0.5, rate=10, agents=1)["Balance"].decisions <= 10


def test_a_server_may_end_the_game(server):
    server.script += [server.welcome(), server.reply(), unity.UnityMessageProto(header={"status": 400})]
    console = Console(file=io.StringIO())
    play(server, console)
    assert "ended the game with status 400" in console.file.getvalue()


def test_faulty_actions_fail_the_run(server):
    server.script += [server.welcome(), server.reply(), server.reply()]
    with pytest.raises(PlayerError, match="4 unanswered"):
        play(server, steps=3)


def test_one_players_failure_stops_the_others(server):
    handshakes = [server.welcome(), server.reply()] * 3
    server.script += [*handshakes, lambda context: context.abort(grpc.StatusCode.INTERNAL, "oops")]
    with pytest.raises(PlayerError, match="oops"):
        play(server, players=3)
    assert [request.header.status for request in server.requests].count(400) == 2


def test_a_silent_server_does_not_hold_up_a_stop(server, monkeypatch):
    monkeypatch.setattr(run, "GOODBYE_SECONDS", 0.1)
    stop, hung_up = threading.Event(), threading.Event()

    def stay_silent(context):
        context.add_callback(hung_up.set)
        stop.set()
        hung_up.wait(30)
        return server.reply()

    server.script += [server.welcome(), server.reply(), stay_silent]
    with pytest.raises(PlayerError, match="stopped answering"):
        play(server, stop=stop)
    assert hung_up.wait(30)


@pytest.mark.parametrize(("terminal", "text"), [(True, "Random play"), (False, "(random play -0.")])
def test_returns_show_while_playing(server, monkeypatch, terminal, text):
    monkeypatch.setattr(run, "PLAIN_REPORT_SECONDS", 0)
    console = Console(file=io.StringIO(), force_terminal=terminal, _environ={"TERM": "xterm"})
    stop = threading.Event()
    playing = threading.Thread(target=play, args=(server, console, stop), kwargs={"rate": 200})
    playing.start()
    try:
        eventually(lambda: text in console.file.getvalue())
        assert playing.is_alive()
    finally:
        stop.set()
        playing.join()
    assert ("\x1b[" in console.file.getvalue()) == terminal
