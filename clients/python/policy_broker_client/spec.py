"""What a behavior observes and how it acts."""

from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ActionSpec:
    continuous: int = 0
    branches: tuple[int, ...] = ()

    def __str__(self) -> str:
        continuous = [f"{self.continuous} continuous"] if self.continuous else []
        discrete = [f"branches {list(self.branches)}"] if self.branches else []
        return " and ".join(continuous + discrete) or "no actions"


@dataclass(frozen=True, slots=True)
class BehaviorSpec:
    # One shape a sensor, in wire order. Images are [channels, height, width], however the player declares them.
    sensors: tuple[Shape, ...]
    # None for a player that joined in mid-run, which sends no brain parameters.
    actions: ActionSpec | None
