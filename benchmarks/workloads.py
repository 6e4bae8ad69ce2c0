"""The rows of the comparison, with their targets."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from benchmarks import ROOT
from benchmarks.observations import corpus
from benchmarks.scene import Scene, read_scene
from benchmarks.stand_ins import write_stand_in
from policy_broker.repository.discovery import discover
from policy_broker_client.errors import UserError

# Unity's example scenes, with their numbers of agents. Of these, only GridWorld masks actions.
VECTOR_EXAMPLES = {"3DBall": 12, "Walker": 10, "Pyramids": 16, "Hallway": 16}
CAMERA_EXAMPLES = {"GridWorldColab": 9, "Visual3DBall": 8}
EXAMPLES = VECTOR_EXAMPLES | CAMERA_EXAMPLES
# Scenes with few agents in Unity, which is the hard case for one player.
FEW_AGENTS = {"Sorter": 7}


@dataclass(frozen=True)
class Workload:
    scene: Scene
    players: int
    # The least ratio of the broker's steps a second to the peer's.
    target: float

    @property
    def name(self) -> str:
        return f"{self.scene.behavior} x{self.scene.agents}, {self.players} player{'s' * (self.players > 1)}"


@cache
def example(name: str) -> Scene:
    """With Unity's trained model from the corpus, or else with a stand-in of the same architecture."""
    folder = corpus()
    model = folder / "models" / f"{name}.onnx" if folder else write_stand_in(name, ROOT / ".cache" / "stand-ins")
    return replace(read_scene(model), agents=EXAMPLES[name], masked=name == "GridWorldColab")


def standard_workloads() -> list[Workload]:
    others = _scenes(_other_corpus_models(), quiet=True)
    return [
        *(Workload(example(name), 1, 2.5 if name == "3DBall" else 3) for name in VECTOR_EXAMPLES),
        *(Workload(example(name), 32, 10 if name == "3DBall" else 7) for name in VECTOR_EXAMPLES),
        *(Workload(replace(example(name), agents=512), 1, 10) for name in ("3DBall", "Walker")),
        *(Workload(example(name), 1, 2.5 if name == "GridWorldColab" else 3) for name in CAMERA_EXAMPLES),
        *(Workload(replace(scene, agents=FEW_AGENTS.get(scene.behavior, scene.agents)), 1, 2) for scene in others),
        *(Workload(scene, 5, 2.5) for scene in others),
    ]


def own_workloads(source: Path) -> list[Workload]:
    """For the models that `serve --models` would find."""
    scenes = _scenes(sorted(files[0].path for files in discover(source.absolute()).values() if files))
    if not scenes:
        raise UserError(f"{source} holds no model that the peer can run. Name an ONNX file or a folder of them.")
    return [Workload(scene, players, target) for players, target in ((1, 2), (32, 3)) for scene in scenes]


def _other_corpus_models() -> list[Path]:
    if not (folder := corpus()):
        return []
    models = [*sorted(folder.glob("models/**/*.onnx")), *sorted(folder.glob("runs/*/*.onnx"))]
    return [model for model in models if model.stem not in EXAMPLES]


def _scenes(models: Iterable[Path], *, quiet: bool = False) -> list[Scene]:
    scenes = []
    for model in models:
        try:
            scenes.append(read_scene(model))
        except UserError as error:
            if not quiet:
                print(f"Left out: {error}", file=sys.stderr)
    return scenes
