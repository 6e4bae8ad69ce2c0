"""Real models and Unity's own communicator, through the socket."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from support.behaviors import assert_same
from support.broker import RunningBroker
from support.oracle import Oracle
from support.playing import EXCHANGE, actions_in, connect, decide, raw_channel, read_capture, record
from support.unity_host import PACKAGES, start_unity, unity_result

REFUSED = {"Basic.nn", "no_actions.onnx", "discrete1vis0vec_2_3action_v1_0.onnx"}


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    """Every model of the corpus side by side."""
    folder = tmp_path_factory.mktemp("corpus")
    for path in [*corpus.glob("models/**/*.*"), *corpus.glob("runs/**/*.onnx")]:
        shutil.copy(path, folder / ("Barracuda.nn" if path.suffix == ".nn" else path.name))
    return folder


@pytest.fixture(scope="module")
def corpus_broker(folder):
    with RunningBroker("--models", folder, "--deterministic") as broker:
        yield broker
        assert broker.metric("fallback_actions_total") == 0


def servable_models():
    folder = os.environ.get("POLICY_BROKER_TEST_DATA", os.devnull)
    found = [name for _, _, names in os.walk(f"{folder}/corpus") for name in names if name.endswith(".onnx")]
    return sorted(name.removesuffix(".onnx") for name in found if name not in REFUSED)


def random_step(oracle, rng, agents):
    observations = [rng.random((agents, *shape), np.float32) for shape in oracle.sensors]
    allowed = [rng.random((agents, size)) < 0.7 for size in oracle.actions.branches]
    for branch in allowed:
        branch[np.arange(agents), rng.integers(branch.shape[1], size=agents)] = True
    return observations, np.concatenate(allowed, axis=1) if allowed else None


def check_step(player, key, oracle, rng, ids, memories, ending=()):
    observations, allowed = random_step(oracle, rng, len(ids))
    records = []
    for row, agent in enumerate(ids):
        sensors = [values[row] for values in observations]
        if agent in ending:
            records.append(record(agent, *sensors, done=True))
            memories.pop(agent, None)
        records.append(record(agent, *sensors, forbidden=() if allowed is None else ~allowed[row]))
    continuous, discrete, memory = oracle.act(observations, allowed, [memories.get(agent) for agent in ids])
    memories.update(zip(ids, memory, strict=True))
    assert_same(decide(player, key, *records), np.concatenate([continuous, discrete], axis=1))


def test_only_the_unservable_files_are_refused(corpus_broker):
    status = corpus_broker.status()
    assert {each["file"] for each in status["refused_models"]} == REFUSED - {"Basic.nn"} | {"Barracuda.nn"}
    assert sorted(model["behavior"] for model in status["models"]) == servable_models()


@pytest.mark.parametrize("name", servable_models())
def test_every_model_agrees_with_onnx_runtime(corpus_broker, folder, name):
    oracle, rng, key, memories = Oracle(folder / f"{name}.onnx"), np.random.default_rng(0), f"{name}?team=0", {}
    with connect(corpus_broker, {key: oracle.actions}) as player:
        for agents in (1, 7, 64):
            check_step(player, key, oracle, rng, list(range(agents)), memories)


@pytest.mark.parametrize(
    "name", ["3DBall", "Walker", "Crawler", "Pyramids", "BigWallJump", "Hallway", "Seeker_sac_lstm"]
)
def test_eight_players_with_the_same_ids_and_ragged_episodes(corpus_broker, folder, name):
    oracle, key = Oracle(folder / f"{name}.onnx"), f"{name}?team=0"

    def play(seed):
        rng, memories = np.random.default_rng(seed), {}
        with connect(corpus_broker, {key: oracle.actions}) as player:
            for _ in range(25):
                ids = rng.permutation(6)[: rng.integers(1, 7)].tolist()
                check_step(player, key, oracle, rng, ids, memories, [agent for agent in ids if rng.random() < 0.15])
            return player.tally.faults

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(play, range(8))) == [0] * 8


@pytest.fixture(scope="module")
def unity_broker(test_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unity-models")
    shutil.copytree(test_data / "unity-host" / "models", folder, dirs_exist_ok=True)
    folder.chmod(0o755)
    shutil.copy(folder / "3DBall.onnx", folder / "Ball.onnx")  # its name in the captures
    with RunningBroker("--models", folder) as broker:
        yield broker


def test_both_packages_of_unitys_communicator_play_at_once(unity_broker, unity_host, tmp_path):
    players = [start_unity(unity_host, package, unity_broker.port, tmp_path, "--seconds", 120) for package in PACKAGES]
    for result in [unity_result(player) for player in players]:
        assert (result["exit"], result["frames"], result["ball_moves"]) == (0, "2000", "8000"), result["output"]
        assert "timeScale" not in result["output"]
    assert unity_broker.metric("fallback_actions_total") == 0
    assert unity_broker.metric("game_statistic_count", key="Lab/Wins") > 0
    assert unity_broker.metric("players_left_total", reason="goodbye") >= 2


@pytest.mark.parametrize("package", PACKAGES)
def test_a_captured_conversation_gets_one_action_for_each_waiting_agent(unity_broker, corpus, package):
    with raw_channel(unity_broker.address) as channel:
        for request in read_capture(corpus / "captures" / f"package-{package}.bin"):
            reply = channel.unary_unary(EXCHANGE)(request)
            for key, records in unity.UnityMessageProto.FromString(request).unity_output.rl_output.agentInfos.items():
                assert len(actions_in(reply, key)) == sum(not each.done for each in records.value)
    assert unity_broker.metric("fallback_actions_total") == 0
