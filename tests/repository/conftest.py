import time

import pytest

from policy_broker.compiler.loading import load_model, prepare_torch
from policy_broker.config.settings import Settings
from policy_broker.repository.catalog import Catalog
from policy_broker.telemetry.metrics import Metrics


class Watched:
    """A catalog with real models, which looks at its files only when told to."""

    def __init__(self, models, snapshots=(), **settings):
        prepare_torch("cpu")
        self.snapshots = {}
        self.catalog = Catalog(Settings(models=models, **settings), Metrics())
        self.catalog.restore(snapshots, load_model)
        self.catalog.on_snapshot = self.snapshots.__setitem__
        self.catalog.refresh(load_model, settle=False)

    def look(self, times=2):
        for _ in range(times):
            self.catalog.refresh(load_model)
        return self

    def model(self, behavior="Kart"):
        return next((entry.current for entry, _ in self.catalog.choices(behavior)), None)

    def file(self, behavior="Kart"):
        return (model := self.model(behavior)) and model.file_name


@pytest.fixture
def watch():
    return Watched


@pytest.fixture
def skip_seconds(monkeypatch):
    def skip(seconds):
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds)

    return skip
