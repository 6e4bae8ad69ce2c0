"""The files in samples/ were written once by a real broker core. They must never be changed or written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from policy_broker_client.recordings import Recording, RecordingError
from policy_broker_client.recordings.files import DamagedFileWarning
from policy_broker_client.spec import ActionSpec, BehaviorSpec

V1 = Path(__file__).parent / "samples" / "v1"
HEADER = b"policy_broker.recording"
MODEL = "Seeker@37144652"
# Agent, the game's clock at each record, whether from its start, whether terminated, and each step's actions.
# Agent 1 sent NaN at time 1 and ran out of time at 4. Agent 2 sent a broken image at 2, and its step at 5 was dropped.
SEEKER = [
    (1, [0, 1, 2], True, True, [[-0.3483419, -0.3317437, 2, 0], [0, 0, 0, 0]]),
    (1, [3, 4], True, False, [[-0.5047252, -0.2696860, 1, 0]]),
    (2, [0, 1], True, False, [[-0.0442586, -0.2368658, 1, 1]]),
    (2, [3, 4], False, False, [[-0.4173193, -0.5109657, 0, 1]]),
    (2, [6, 7], False, False, [[-0.4034088, -0.0891277, 2, 0]]),
]


def test_version_1_opens_whole():
    recording = Recording(V1)
    assert recording.behaviors == ["No model/é", "Seeker"]
    assert recording.kind("Seeker").spec == BehaviorSpec(((2,), (3, 2, 2), (2, 3)), ActionSpec(2, (3, 2)))
    episodes = sorted(recording.episodes("Seeker"), key=lambda episode: (episode.agent, episode.started))
    for episode, (agent, clock, from_start, terminated, actions) in zip(episodes, SEEKER, strict=True):
        times = np.float32(clock)
        broken = (agent == 1) & (times == 1)
        vectors = np.column_stack([np.where(broken, np.nan, times), np.full(len(times), agent)])
        seen = np.where(broken[:, None], np.nan, vectors)[:-1]
        masks = np.where(((agent == 1) & (times == 0))[:, None], [0, 1, 1, 1, 0], 1)
        assert (episode.writer, episode.player, episode.team) == ("20270102T085440Z-4098cdc8", 1, 1)
        assert (episode.agent, episode.from_start, episode.terminated) == (agent, from_start, terminated)
        assert episode.started.astype("M8[s]") == np.datetime64("2027-01-02T08:54:40")
        np.testing.assert_equal(
            episode.observations,
            {
                "obs_0": vectors,
                "obs_1": (np.arange(12, dtype=np.float32) + times[:, None]).reshape(-1, 3, 2, 2) / np.float32(255),
                "obs_2": np.ones((2, 3)) * times[:, None, None] / 2,
            },
        )
        np.testing.assert_equal(episode.extras, {"log_prob": seen[:, 0], "value_estimate": seen[:, 1], "act": 2 * seen})
        np.testing.assert_equal([episode.rewards, episode.group_rewards], [times[1:], -times[1:]])
        np.testing.assert_array_equal(episode.action_masks, masks)
        np.testing.assert_allclose(
            np.hstack([episode.continuous_actions, episode.discrete_actions]), actions, atol=1e-6
        )
        assert episode.group_ids.tolist() == [5] * len(times)
        assert episode.idle.tolist() == broken[:-1].tolist()
        assert episode.models.tolist() == ["" if idle else MODEL for idle in broken[:-1]]

    (idle,) = recording.episodes("No model/é")
    assert idle.observations["obs_0"].tolist() == [[0.5], [1.5]]
    assert (idle.discrete_actions.tolist(), idle.rewards.tolist(), idle.idle.tolist()) == ([[1]], [1], [True])


def rewrite(folder, **header):
    """As a later release might write the sample: with a column and header keys that are unknown today."""
    for path in V1.iterdir():
        table = pa.ipc.open_stream(path).read_all()
        table = table.add_column(0, "novelty", pa.array(range(len(table))))
        table = table.replace_schema_metadata({HEADER: json.dumps(json.loads(table.schema.metadata[HEADER]) | header)})
        with pa.ipc.new_stream(str(folder / path.name), table.schema) as stream:
            stream.write_table(table)


def test_unknown_columns_and_keys_are_passed_over(tmp_path):
    rewrite(tmp_path, novelty=1)
    assert sorted(map(len, Recording(tmp_path).episodes("Seeker"))) == [1, 1, 1, 1, 2]


def test_a_newer_version_is_refused(tmp_path):
    rewrite(tmp_path, version=2)
    with pytest.raises(RecordingError, match="has recording format 2, and this release reads up to 1: upgrade"):
        Recording(tmp_path)


def test_other_files_in_the_folder_are_passed_over(tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "._Seeker.arrows").write_bytes(b"\x00\x05\x16\x07" + bytes(4092))
    (tmp_path / "empty.arrows").touch()
    (tmp_path / "folder.arrows").mkdir()
    with pa.ipc.new_stream(str(tmp_path / "foreign.arrows"), pa.schema({"x": pa.int8()})):
        pass
    assert Recording(tmp_path).behaviors == Recording(V1).behaviors


def test_damage_inside_a_file_is_reported_and_the_rest_is_read(tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.glob("*-000001.arrows")
    file.write_bytes(file.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"junk", 1))
    with pytest.warns(DamagedFileWarning, match="000001.arrows is damaged near byte"):
        assert [episode.rewards.tolist() for episode in Recording(tmp_path).episodes("Seeker")] == [[4], [7]]
