import prometheus_client
from hypothesis import given
from hypothesis import strategies as st

from policy_broker.telemetry.histogram import Histogram


@given(st.lists(st.tuples(st.sampled_from("ab"), st.floats(0, 100) | st.sampled_from([0.5, 1, 4]))))
def test_it_exports_what_prometheus_clients_own_histogram_does(observations):
    pages = []
    for kind in (Histogram, prometheus_client.Histogram):
        registry = prometheus_client.CollectorRegistry()
        histogram = kind("size", "Sizes.", ["model"], namespace="test", registry=registry, buckets=[0.5, 1, 4])
        for model, value in [("gone", 1), *observations]:
            histogram.labels(model).observe(value)
        histogram.remove("gone")
        pages.append([sample for sample in next(iter(registry.collect())).samples if "_created" not in sample.name])
    assert pages[0] == pages[1]
