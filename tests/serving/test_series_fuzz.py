from functools import partial

import prometheus_client
import pytest
from hypothesis import given
from hypothesis import strategies as st

from policy_broker.telemetry import series

METHODS = {"Counter": "inc", "Gauge": "set", "Summary": "observe", "Histogram": "observe"}


@pytest.mark.parametrize("kind", METHODS)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.floats(0, 100) | st.sampled_from([0.5, 1, 4]))))
def test_a_family_exports_what_prometheus_clients_own_metric_does(kind, observations):
    options = {"buckets": [0.5, 1, 4]} if kind == "Histogram" else {}
    ours = series.Family(partial(getattr(series, kind), **options), "size", "Sizes.", ("model",))
    theirs = getattr(prometheus_client, kind)("size", "Sizes.", ["model"], registry=None, **options)
    for family in (ours, theirs):
        for model, value in [("gone", 1), *observations]:
            getattr(family.labels(model), METHODS[kind])(value)
    ours.remove_model("gone")
    theirs.remove("gone")
    (expected,) = theirs.collect()
    expected.samples = [sample for sample in expected.samples if "_created" not in sample.name]
    assert ours.collect() == expected
