import tracemalloc

import pytest

from policy_broker_client.demonstrations import HEAD_BYTES, DemoError, read_demo
from policy_broker_client.spec import ActionSpec


@pytest.mark.parametrize(
    ("file", "behavior", "actions", "steps"),
    [
        ("Expert3DBall", "3DBallLearning", ActionSpec(2), 549),
        ("ExpertPyramid", "Pyramids", ActionSpec(0, (5,)), 1751),
        ("testdcvis", "VisualFoodCollectorLearning", ActionSpec(0, (3, 3, 3, 2)), 38),
        ("testhybridvis", "VisualFoodCollector", ActionSpec(3, (2,)), 25),
    ],
)
def test_recordings_of_each_release(corpus, file, behavior, actions, steps):
    demo = read_demo(corpus / "demos" / f"{file}.demo")
    assert (demo.behavior, demo.actions, sum(1 for _ in demo.records())) == (behavior, actions, steps)


def test_the_records_agree_with_the_counts_that_unity_wrote(corpus):
    paths = sorted((corpus / "demos").glob("*.demo"))
    assert len(paths) >= 10
    for demo in map(read_demo, paths):
        infos = [record.agent_info for record in demo.records()]
        # Closing the file counts one more episode.
        assert sum(info.done for info in infos) + 1 == demo.meta.number_episodes, demo.path
        assert sum(info.reward for info in infos) / demo.meta.number_episodes == pytest.approx(
            demo.meta.mean_reward, rel=1e-3
        )


BAD = {
    "interrupted": (lambda build: build(steps=0), "0 steps.*interrupted"),
    "cut in a record": (lambda build: build()[:-20], "cut short at record 4 of 4"),
    "cut in the head": (lambda build: build()[:40], "cut short before its first record"),
    "count too high": (lambda build: build(steps=2**31 - 1), "at record 5 of"),
    "zero-filled": (lambda build: build(dones=(), steps=9)[:58] + bytes(999), "damaged at record 1"),
    "empty": (lambda build: b"", "is empty"),
    "text": (lambda build: b"behaviors:\n  Ball:\n    trainer_type: ppo\n" * 9, "not a .demo file"),
    "zeros": (lambda build: bytes(999), "not a .demo file"),
    "LFS pointer": (lambda build: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_bad_file_is_named_with_its_fault(tmp_path, demo_bytes, content, message):
    path = tmp_path / "bad.demo"
    path.write_bytes(content(demo_bytes))
    with pytest.raises(DemoError, match=f"bad.demo .*{message}"):
        read_demo(path)


def test_a_missing_file_a_folder_and_a_model(tmp_path, corpus):
    cases = {tmp_path / "gone": "cannot read", tmp_path: "not a file", corpus / "models/Basic.onnx": "not a .demo"}
    for path, message in cases.items():
        with pytest.raises(DemoError, match=message):
            read_demo(path)


def test_a_huge_claimed_length_is_not_allocated(tmp_path, demo_bytes):
    path = tmp_path / "huge.demo"
    path.write_bytes(demo_bytes()[:HEAD_BYTES] + b"\xff\xff\xff\xff\x07")
    tracemalloc.start()
    try:
        with pytest.raises(DemoError):
            read_demo(path)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
