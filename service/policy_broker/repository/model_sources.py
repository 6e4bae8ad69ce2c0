"""Where the settings say that each behavior's models come from."""

from collections.abc import Mapping
from pathlib import Path

from policy_broker.config.settings import BUNDLED_POLICIES, Settings
from policy_broker.repository.discovery import explain_missing
from policy_broker_client.errors import UserError


class Sources:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.keys = settings.behaviors.keys()
        # Each path under `behaviors`, with its key.
        self.configured = [
            (path, name)
            for name, behavior in settings.behaviors.items()
            for split in (behavior.model or {}, *behavior.teams.values())
            for path in split
        ]
        self.default = settings.models or (None if self.configured else BUNDLED_POLICIES)
        named: dict[Path, set[str]] = {}
        for path, name in self.configured:
            named.setdefault(path, set()).add(name)
        # Each file or folder, with the behaviors wanted from it, or None for all.
        self.watched: dict[Path, set[str] | None] = {**named, self.default: None} if self.default else {**named}

    def require_paths(self) -> None:
        """For the start of the service only: a path that goes missing later changes nothing."""
        for path in self.watched:
            if not path.exists():
                raise UserError(explain_missing(path, "Name a model file, or a folder that holds models."))

    def split(self, behavior: str, team: int | None) -> Mapping[Path, float]:
        """The paths that share this behavior's episodes, with their weights."""
        configured = self._settings.behavior(behavior)
        return configured.teams.get(team or 0) or configured.model or ({self.default: 1} if self.default else {})
