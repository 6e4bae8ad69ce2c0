"""Whatever a file holds, the reader gives every record that it promised, or a DemoError."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policy_broker_client.demonstrations import DemoError, read_demo


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "fuzzed.demo"

    def records_of(content):
        path.write_bytes(content)
        try:
            demo = read_demo(path)
        except DemoError:
            return None
        records = list(demo.records())
        assert len(records) == demo.meta.number_steps > 0
        return records

    return records_of


@given(st.lists(st.tuples(st.integers(0, 260), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=4))
def test_spliced_recordings(read, demo_bytes, splices):
    content = bytearray(demo_bytes())
    for start, length, replacement in splices:
        content[start : start + length] = replacement
    read(content)


@given(st.integers(0, 60), st.binary(max_size=300))
def test_noise_after_a_true_beginning(read, demo_bytes, keep, noise):
    read(demo_bytes()[:keep] + noise)


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.integers(1, 400))
def test_a_cut_file_is_refused_or_whole(read, demo_bytes, dones, cut):
    content = demo_bytes(dones)
    whole = read(content)
    assert [record.agent_info.done for record in whole] == dones
    assert read(content[:-cut]) in (None, whole)
