import pytest
from prometheus_client.parser import text_string_to_metric_families
from service_helpers import SPECIAL_NAME


@pytest.fixture
def samples(api):
    """The value of each sample, by metric name and label values."""
    values = {}
    for family in text_string_to_metric_families(api.request("/metrics").content.decode()):
        for sample in family.samples:
            values[sample.name, *sample.labels.values()] = sample.value
    return values


def test_good_values_are_exported(samples):
    assert 30 < samples["coal_d2_d50_mm", SPECIAL_NAME] < 46
    assert samples["coal_d2_lumps_total", SPECIAL_NAME] > 0
    assert samples["coal_d2_watchdog_total",] > 0


def test_bad_values_are_omitted(samples):
    assert ("coal_d2_d50_mm", "offline") not in samples
    assert samples["coal_d2_quality", "offline", "d50_mm"] == 2
