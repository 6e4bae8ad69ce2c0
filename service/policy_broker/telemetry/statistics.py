"""The game's own statistics, from its side channel to metrics."""

import math

from policy_broker.telemetry.metrics import Metrics
from policy_broker.telemetry.series import OVERFLOW, label_value
from policy_broker_client.wire import side_channels
from policy_broker_client.wire.limits import MAX_SIDE_CHANNEL_FRAMES_PER_STEP
from policy_broker_client.wire.side_channels import MalformedFrameError


def export_statistics(side_channel: bytes, metrics: Metrics) -> None:
    """Whatever else the bytes hold is counted and skipped."""
    try:
        for count, (channel, payload) in enumerate(side_channels.read_frames(side_channel)):
            if count == MAX_SIDE_CHANNEL_FRAMES_PER_STEP:
                metrics.skipped_frames.labels("limit").inc()
                return
            if channel == side_channels.STATISTICS:
                _export(payload, metrics)
            else:
                metrics.skipped_frames.labels("unknown_channel").inc()
    except MalformedFrameError:
        metrics.skipped_frames.labels("malformed").inc()


def _export(payload: bytes, metrics: Metrics) -> None:
    try:
        statistic = side_channels.read_statistic(payload)
    except MalformedFrameError:
        metrics.skipped_frames.labels("malformed").inc()
        return
    if not math.isfinite(statistic.value):  # one NaN would spoil the sum for good
        metrics.skipped_frames.labels("not_finite").inc()
        return
    key = label_value(statistic.key)
    if not metrics.last_statistics.has_room_for(key):  # so that a key past the limit costs what any other does
        key = OVERFLOW
    metrics.statistics.labels(key, statistic.aggregation.name.lower()).observe(statistic.value)
    metrics.last_statistics.labels(key).set(statistic.value)
