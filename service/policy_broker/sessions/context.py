from dataclasses import dataclass
from random import Random

from policy_broker.config.settings import Settings
from policy_broker.repository.catalog import Catalog
from policy_broker.sessions.turn import Recorder
from policy_broker.telemetry.events import Analytics


@dataclass(frozen=True, slots=True)
class Context:
    """What all the players of one broker share."""

    settings: Settings
    catalog: Catalog
    analytics: Analytics
    recorder: Recorder | None
    random: Random
