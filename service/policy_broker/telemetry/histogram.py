"""A histogram for the serving path. A step makes five observations, and prometheus-client's take a microsecond each."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.metrics_core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString


class Series:
    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * len(bounds)
        self.total = 0.0

    def observe(self, value: float) -> None:
        # No lock: CPython hands over the GIL at calls and loops, and never inside one of these additions.
        bucket = bisect_left(self._bounds, value)
        self.counts[bucket] += 1
        self.total += value


class Histogram:
    """A custom collector, with the constructor, `labels` and `remove` of prometheus-client's own metrics."""

    def __init__(
        self,
        name: str,
        description: str,
        labels: Sequence[str],
        *,
        namespace: str,
        registry: CollectorRegistry,
        buckets: Sequence[float],
    ) -> None:
        self._name, self._description, self._labelnames = f"{namespace}_{name}", description, labels
        self._bounds = [*map(float, buckets), float("inf")]
        self._series: dict[tuple[str, ...], Series] = {}
        registry.register(self)

    def labels(self, *values: str) -> Series:
        return self._series.setdefault(values, Series(self._bounds))

    def remove(self, *values: str) -> None:
        del self._series[values]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._description, labels=self._labelnames)
        bounds = list(map(floatToGoString, self._bounds))
        for values, series in self._series.copy().items():
            family.add_metric(values, list(zip(bounds, accumulate(series.counts.copy()), strict=True)), series.total)
        yield family
