"""Writes a Minari dataset. Minari writes the metadata; the episodes go straight to HDF5, in Minari's layout.

Minari's own writer makes every array resizable and goes through it item by item, which takes many times longer.
"""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from policy_broker_client import tensor_names as names
from policy_broker_client.extras import require_extra
from policy_broker_client.recordings.episodes import Episode
from policy_broker_client.recordings.format import Kind, RecordingError
from policy_broker_client.recordings.recording import Recording

require_extra("minari", "minari", "h5py")

import minari  # noqa: E402
from gymnasium import spaces  # noqa: E402
from minari.dataset.minari_storage import MinariStorage  # noqa: E402

from policy_broker_client.recordings.hdf5_trees import Tree, tree_writer  # noqa: E402

_DATA_FILE = "main_data.hdf5"
_DATASET_ID = re.compile(r"([-\w]{2,}/)*[-\w]+-v\d+")


class Written(NamedTuple):
    dataset_id: str
    episodes: int
    steps: int


def write_minari(
    recording: Recording,
    behavior: str,
    folder: str | PathLike[str],
    *,
    variant: int | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> Written:
    """`folder/data` appears whole or not at all. `advance` is told of the recording's bytes that have been read."""
    folder = Path(folder).absolute()  # Minari cannot measure a dataset at a relative path
    kind = recording.kind(behavior, variant)
    try:
        with _staged(folder) as data:
            unfinished = data / "episodes"
            episodes, steps, largest = _write_episodes(
                unfinished, kind, recording.episodes(behavior, variant, advance=advance)
            )
            if not episodes:
                raise RecordingError(f"{recording.folder} holds no whole step of {behavior!r} yet: record for longer.")
            storage = MinariStorage.new(
                data, _observation_space(kind), _action_space(kind, largest), data_format="hdf5"
            )
            unfinished.replace(data / _DATA_FILE)
            written = Written(_dataset_id(folder), episodes, steps)
            storage.update_metadata(
                {
                    "dataset_id": written.dataset_id,
                    "minari_version": minari.__version__,
                    "total_episodes": episodes,
                    "total_steps": steps,
                    "dataset_size": storage.get_size(),
                    "description": "Recorded by Policy Broker.",
                    "behavior": behavior,
                }
            )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise RecordingError(f"Cannot write the dataset in {folder}: {cause}.") from error
    return written


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    if (folder / "data").exists():
        raise RecordingError(f"{folder / 'data'} already exists: delete it, or name another folder.")
    is_new = not folder.exists()
    # Minari passes over hidden folders, so even what a SIGKILL leaves behind is not taken for a dataset.
    staging = folder / f".partial-{secrets.token_hex(4)}"
    staging.mkdir(parents=True)
    try:
        yield staging
        staging.rename(folder / "data")
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _write_episodes(path: Path, kind: Kind, episodes: Iterable[Episode]) -> tuple[int, int, float]:
    """Returns the episodes, the steps, and the largest magnitude of a continuous action."""
    count, steps, largest = 0, 0, 0.0
    with tree_writer(path) as writer:
        for count, episode in enumerate(episodes, 1):
            attributes = {
                "id": count - 1,
                "total_steps": len(episode),
                "player": episode.player,
                "team": episode.team,
                "agent": episode.agent,
                "from_start": int(episode.from_start),
                "cut": int(episode.cut),
                "complete": int(episode.complete),
            }
            writer.add(f"episode_{count - 1}", _tree(kind, episode), attributes)
            steps += len(episode)
            largest = max(largest, float(np.abs(episode.continuous_actions).max(initial=0)))
    return count, steps, largest


def _tree(kind: Kind, episode: Episode) -> Tree:
    terminations, truncations = episode.endings()
    # Minari's infos have an entry for each observation, so what belongs to an action ends in a blank.
    infos: dict[str, NDArray[Any]] = {
        "model": _padded(episode.models, ""),
        "idle": _padded(episode.idle, False),
        "group_id": episode.group_ids,
        "group_reward": _padded(episode.group_rewards, 0),
        # Also here, since `filter_episodes` cannot see an episode's metadata.
        "cut": np.full(len(episode) + 1, episode.cut),
        "complete": np.full(len(episode) + 1, episode.complete),
    }
    if kind.branches:
        infos[names.ACTION_MASKS] = episode.action_masks
    infos |= {name: _padded(values, np.nan) for name, values in episode.extras.items()}
    discrete = episode.discrete_actions.astype(np.int64)
    return {
        "observations": episode.observations,
        "actions": _by_kind(kind, episode.continuous_actions, discrete[:, 0] if len(kind.branches) == 1 else discrete),
        "rewards": episode.rewards,
        "terminations": terminations,
        "truncations": truncations,
        "infos": infos,
    }


def _padded(values: NDArray[Any], blank: object) -> NDArray[Any]:
    padded = np.empty((len(values) + 1, *values.shape[1:]), values.dtype)
    padded[:-1], padded[-1] = values, blank
    return padded


def _by_kind(kind: Kind, continuous: Any, discrete: Any) -> Any:
    if kind.continuous and kind.branches:
        return {names.CONTINUOUS_ACTIONS: continuous, names.DISCRETE_ACTIONS: discrete}
    return discrete if kind.branches else continuous


def _observation_space(kind: Kind) -> spaces.Dict:
    boxes = [spaces.Box(-np.inf, np.inf, shape) for shape in kind.sensors]
    return spaces.Dict([(names.observation(index), box) for index, box in enumerate(boxes)])


def _action_space(kind: Kind, largest: float) -> Any:
    # ML-Agents' own range, unless a policy went beyond it.
    bound = 1 if largest <= 1 else np.inf
    sizes = [max(size, 1) for size in kind.branches]
    discrete = spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)
    space = _by_kind(kind, spaces.Box(-bound, bound, (kind.continuous,)), discrete)
    return spaces.Dict(space) if isinstance(space, dict) else space


def _dataset_id(folder: Path) -> str:
    """The id under which `minari.load_dataset` finds the folder, if it has one. Minari needs an id in any case."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets").resolve()
    folder = folder.resolve()
    name = folder.relative_to(root).as_posix() if root in folder.parents else folder.name
    return name if _DATASET_ID.fullmatch(name) else re.sub(r"\W", "_", folder.name or "recording") + "-v0"
