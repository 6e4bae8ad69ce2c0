"""Bounds on one exchange. docs/reliability.md lists them with what happens past each."""

MAX_REQUEST_BYTES = 128 * 2**20
# Unity's own: it quits on a longer reply.
MAX_REPLY_BYTES = 4 * 2**20
# Every two bytes of packed integers count as one.
MAX_FIELDS_PER_REQUEST = 2**22
MAX_AGENTS_PER_STEP = 50_000
# A compressed one counts once for every three channels, as it takes that many PNGs.
MAX_OBSERVATIONS_PER_STEP = 250_000
MAX_BEHAVIORS_PER_PLAYER = 256
MAX_BEHAVIOR_NAME_LENGTH = 1024
MAX_SENSORS_PER_AGENT = 1024
# Kinds of agent, by their sensors, under one behavior key in one step. A trainer allows only one.
MAX_LAYOUTS_PER_BEHAVIOR = 16
MAX_BRANCHES = 4096
# Continuous actions, and also the sum of the branch sizes.
MAX_ACTIONS = 2**20
MAX_IMAGE_PIXELS = 4096 * 4096
MAX_PNG_CHANNELS = 4096
MAX_DECODED_FLOATS_PER_STEP = 2**27
MAX_SIDE_CHANNEL_FRAMES_PER_STEP = 100_000


class LimitError(Exception):
    def __init__(self, what: str, got: int, limit: int) -> None:
        super().__init__(f"{got:,} {what} is past the limit of {limit:,}")


def enforce(what: str, got: int, limit: int) -> None:
    if got > limit:
        raise LimitError(what, got, limit)
