"""The broker's core in this process, with real models and no network, for tests that must order events exactly."""

import itertools

from policy_broker.broker import Broker
from policy_broker.compiler.loading import load_model, prepare_torch
from policy_broker.config.settings import Settings
from policy_broker.sessions.conversation import Call
from policy_broker.telemetry.metrics import Metrics
from support.playing import actions_in, hello_bytes, step_bytes


class Core:
    def __init__(self, models, **settings):
        self.broker = Broker(Settings(models=models, **{"deterministic": True, "seed": 0} | settings), Metrics())
        self.broker.start(load_model, prepare_torch("cpu"))
        self._peers = itertools.count()

    def join(self, key, actions):
        return CorePlayer(self, f"peer {next(self._peers)}", key, actions)

    def call(self, call):
        (reply,) = self.broker.exchange([call])
        if isinstance(reply, Exception):
            raise reply
        return reply

    def notice_files(self):
        """A file is read once two looks agree."""
        self.broker.refresh_models(load_model)
        self.broker.refresh_models(load_model)

    def metric(self, name, **labels):
        samples = [sample for family in self.broker.collect() for sample in family.samples]
        return sum(s.value for s in samples if s.name == f"policy_broker_{name}" and labels.items() <= s.labels.items())


class CorePlayer:
    def __init__(self, core, peer, key, actions):
        self.peer = peer
        self._core, self._key, self._unannounced = core, key, {key: actions}
        core.call(Call(hello_bytes(), peer))

    def call_for(self, *records):
        brains, self._unannounced = self._unannounced, None
        return Call(step_bytes({self._key: records}, brains), self.peer)

    def decide(self, *records):
        return actions_in(self._core.call(self.call_for(*records)), self._key)

    def status(self):
        (player,) = [player for player in self._core.broker.status()["players"] if player["peer"] == self.peer]
        return player["behaviors"][0]
