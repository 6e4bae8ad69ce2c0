"""Small games with real dynamics. Each has a bundled policy, named after its behavior."""

from policy_broker_client.errors import UserError
from policy_broker_client.player.scenes.balance import Balance
from policy_broker_client.player.scenes.corridor import Corridor
from policy_broker_client.player.scenes.masked_grid import MaskedGrid
from policy_broker_client.player.scenes.scene import Scene

SCENES: dict[str, type[Scene]] = {scene.behavior: scene for scene in (Balance, MaskedGrid, Corridor)}

__all__ = ["SCENES", "Balance", "Corridor", "MaskedGrid", "Scene", "find_scene"]


def find_scene(name: str) -> type[Scene]:
    for behavior, scene in SCENES.items():
        if behavior.lower() == name.lower():
            return scene
    raise UserError(f"there is no scene named {name!r}; choose from {', '.join(SCENES)}")
