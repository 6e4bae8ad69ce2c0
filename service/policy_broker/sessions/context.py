from dataclasses import dataclass
from random import Random

from policy_broker.analytics.events import Analytics
from policy_broker.models.catalog import Catalog
from policy_broker.sessions.turn import Recorder
from policy_broker.settings import Settings


@dataclass(frozen=True, slots=True)
class Context:
    """What all the players of one broker share."""

    settings: Settings
    catalog: Catalog
    analytics: Analytics
    recorder: Recorder | None
    random: Random
