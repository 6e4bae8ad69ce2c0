"""A mixture of two models can be a valid file, and must not be served."""

import os
import shutil
import sys

import onnx
import pytest

from policy_broker.repository.discovery import Scanner
from support.behaviors import write_ball

GRAPH, DATA = "Kart.onnx", "Kart.onnx.data"
# Weights under this many bytes stay in the graph's file.
SOME_INSIDE, NONE_INSIDE, ALL_INSIDE = 200, 0, 10**9


def export(folder, seed, threshold):
    folder.mkdir()
    write_ball(folder / GRAPH, seed)
    model = onnx.load(folder / GRAPH)
    onnx.save(model, folder / GRAPH, save_as_external_data=True, location=DATA, size_threshold=threshold)
    return folder


def replace(source, folder):
    shutil.copy(source, folder / ".staged").replace(folder / source.name)


def overwrite(source, folder, share=1):
    with (folder / source.name).open("r+b") as file:
        file.write(source.read_bytes()[: int(source.stat().st_size * share)])


@pytest.mark.parametrize("order", [(GRAPH, DATA), (DATA, GRAPH)])
def test_a_graph_and_its_weights_wait_for_each_other(watch, tmp_path, order, skip_seconds):
    served, new = export(tmp_path / "served", 0, SOME_INSIDE), export(tmp_path / "new", 1, SOME_INSIDE)
    watched = watch(served)
    old = watched.model()
    replace(new / order[0], served)
    watched.look()
    skip_seconds(3600)
    assert watched.look().model() is old
    ((_, reason),) = watched.catalog.failures()
    assert f"{order[0]} has changed and {order[1]} has not" in reason
    replace(new / order[1], served)
    assert (watched.look().model().name, watched.catalog.failures()) == (watch(new).model().name, [])
    assert not old.withdrawn


def test_touching_the_other_file_ends_the_wait(watch, tmp_path, skip_seconds):
    served, new = export(tmp_path / "served", 0, SOME_INSIDE), export(tmp_path / "new", 1, SOME_INSIDE)
    watched = watch(served)
    replace(new / DATA, served)
    watched.look()
    (served / GRAPH).touch()
    watched.look()
    skip_seconds(6)
    assert watched.look().model().name == watch(served).model().name


def test_new_weights_for_a_graph_that_holds_none_are_served_after_a_pause(watch, tmp_path, skip_seconds):
    served, new = export(tmp_path / "served", 0, NONE_INSIDE), export(tmp_path / "new", 1, NONE_INSIDE)
    watched = watch(served)
    old = watched.model()
    replace(new / DATA, served)
    assert watched.look().model() is old
    skip_seconds(6)
    assert watched.look().model().name == watch(new).model().name


def test_a_mixture_that_was_there_at_start_is_withdrawn_once_it_is_completed(watch, tmp_path, skip_seconds):
    served, new = export(tmp_path / "served", 0, SOME_INSIDE), export(tmp_path / "new", 1, SOME_INSIDE)
    os.utime(served / DATA, (1e9, 1e9))
    replace(new / GRAPH, served)
    watched = watch(served)
    mixture = watched.model()
    replace(new / DATA, served)
    watched.look()
    skip_seconds(6)
    assert watched.look().model().name == watch(new).model().name
    assert mixture.withdrawn


@pytest.mark.parametrize("seconds", [2, 60])
@pytest.mark.parametrize(("name", "threshold"), [(GRAPH, ALL_INSIDE), (DATA, SOME_INSIDE)])
def test_a_write_in_place_that_stalls(watch, tmp_path, skip_seconds, name, threshold, seconds):
    served, new = export(tmp_path / "served", 0, threshold), export(tmp_path / "new", 1, threshold)
    watched = watch(served)
    old = watched.model()
    if name == DATA:
        replace(new / GRAPH, served)
    overwrite(new / name, served, share=0.6)
    watched.look()
    skip_seconds(seconds)
    meanwhile = watched.look().model()
    assert (meanwhile is old) == (seconds == 2)
    overwrite(new / name, served)
    watched.look()
    skip_seconds(6)
    assert watched.look().model().name == watch(new).model().name
    assert meanwhile.withdrawn == (meanwhile is not old)
    assert not any(version.withdrawn for version in watched.catalog.choices("Kart")[0][0].versions())


def test_a_reader_finds_a_model_at_every_moment_of_a_withdrawal(watch, tmp_path, skip_seconds):
    served, new = export(tmp_path / "served", 0, SOME_INSIDE), export(tmp_path / "new", 1, SOME_INSIDE)
    os.utime(served / DATA, (1e9, 1e9))
    watched = watch(served)
    mixture, ((entry, _),) = watched.model(), watched.catalog.choices("Kart")
    replace(new / DATA, served)
    watched.look()
    skip_seconds(6)
    counts = set()

    def read(frame, *_):
        counts.add(len(entry.versions()))
        return read if "repository" in frame.f_code.co_filename else None

    tracer = sys.gettrace()
    sys.settrace(read)
    try:
        watched.look()
    finally:
        sys.settrace(tracer)
    assert mixture.withdrawn
    assert min(counts) == 1


def test_the_side_files_of_deleted_checkpoints_are_forgotten(tmp_path):
    scanner = Scanner(tmp_path)
    for step in range(1000, 6000, 1000):
        (tmp_path / f"Kart-{step - 1000}.onnx").unlink(missing_ok=True)
        (checkpoint := tmp_path / f"Kart-{step}.onnx").touch()
        scanner.side_files[checkpoint] = [tmp_path / f"{step}.weights"]
        scanner.look()
    assert list(scanner.side_files) == [checkpoint]
