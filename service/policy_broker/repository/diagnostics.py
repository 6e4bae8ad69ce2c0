"""Says why a behavior has no model, and which of the settings under `behaviors` have no effect."""

from collections.abc import Callable, Iterator
from pathlib import Path

from policy_broker.config.settings import BUNDLED_POLICIES
from policy_broker.repository.discovery import closest
from policy_broker.repository.model_sources import Sources
from policy_broker_client import logs

_MOST_ASKED_NAMES = 256
_MOST_LISTED_NAMES = 10
# Above the likeness of 3DBall and 3DBallHard.
_MISSPELLING_CUTOFF = 0.8

# A setting, and why it has no effect.
Finding = tuple[str, str]


class Diagnostics:
    def __init__(self, sources: Sources) -> None:
        # The behaviors that each source holds, wanted or not. None for one that is no folder.
        self.held: dict[Path, list[str] | None] = {}
        self.vacant_paths: set[Finding] = set()
        # Only a suspicion: Agent1 may be a behavior that has yet to play beside Agent2.
        self.doubtful_keys: set[Finding] = set()
        self._sources = sources
        self.asked: set[str] = set()

    def note_asked(self, behavior: str) -> None:
        if len(self.asked) < _MOST_ASKED_NAMES or behavior in self._sources.keys:
            self.asked.add(behavior)

    def review(self, serves: Callable[[Path, str], object]) -> None:
        """Logs each new finding. `serves` tells whether a source has a file for a behavior."""
        known = self.vacant_paths | self.doubtful_keys
        self.vacant_paths = {
            (f"behaviors.{key}", f"a path set for {key!r} plays no episodes: {self._explain_vacancy(path, key)}")
            for path, key in self._sources.configured
            if not serves(path, key)
        }
        self.doubtful_keys = set(self._doubtful_keys())
        for setting, reason in sorted((self.vacant_paths | self.doubtful_keys) - known):
            logs.warning("setting_unused", setting=setting, reason=reason)

    def remedy(self, behavior: str, team: int | None) -> str:
        """For a behavior that has no file."""
        vacancies = [self._explain_vacancy(path, behavior) for path in self._sources.split(behavior, team)]
        remedy = "; ".join(vacancies) or "set `models`, or give it a `model` under `behaviors`"
        unused = {key for _, key in self._sources.configured} - self.asked.copy()
        if behavior not in self._sources.keys and (key := closest(behavior, unused, _MISSPELLING_CUTOFF)):
            return f"{remedy}. Or, if the key {key!r} under `behaviors` is meant for it, spell that exactly"
        return remedy

    def _doubtful_keys(self) -> Iterator[Finding]:
        """A key is in doubt while nobody has asked for it, and the default folder has no model of its name."""
        asked, keys, default = self.asked.copy(), self._sources.keys, self._sources.default
        for key in keys - asked - set((self.held.get(default) if default else None) or ()):
            if name := closest(key, asked - keys, _MISSPELLING_CUTOFF):
                reason = (
                    f"the key {key!r} under `behaviors` does not apply to {name!r}, since names must match exactly. "
                    f"Rename it, or add `{name!r}: {{}}` if they are two behaviors"
                )
                yield f"behaviors.{key}", reason

    def _explain_vacancy(self, source: Path, behavior: str) -> str:
        """Names the folder without its path, as /status does every file."""
        if (held := self.held.get(source)) is None:
            return f"{source.absolute().name!r} is missing"
        if behavior in held:
            return "its file has not been loaded yet"
        listed = ", ".join(map(repr, held[:_MOST_LISTED_NAMES])) + (" and more" if held[_MOST_LISTED_NAMES:] else "")
        close = closest(behavior, held)
        hint = f" (there is one for {close!r}, and names must match in letter case too)" if close else ""
        contents = f"models for {listed}" if held else "no model"
        if source == BUNDLED_POLICIES:
            return f"give --models, without which there are only the bundled {contents}{hint}"
        return f"add {behavior + '.onnx'!r} to the folder {source.absolute().name!r}, which holds {contents}{hint}"
