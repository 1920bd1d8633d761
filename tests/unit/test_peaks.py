"""Peak sketches use bounded memory, and their estimates stay close to the true values."""

import random
from ipaddress import IPv4Address

import pytest

from ra_django.events.usage_sketch import MAX_ENTRIES, PeakDistribution, PeakSketch

WORKER_COUNT = 4
FIRST_ADDRESS = IPv4Address("45.0.0.0")


@pytest.fixture(scope="module", params=[50, 3000, 100_000])
def client_peaks(request):
    generator = random.Random(request.param)
    return [int(generator.paretovariate(1.2)) for _ in range(request.param)]


@pytest.fixture(scope="module")
def worker_sketches(client_peaks):
    """Record each client twice, below its peak and at it, in randomly chosen sketches."""
    generator = random.Random(0)
    sketches = [PeakSketch() for _ in range(WORKER_COUNT)]
    for index, peak in enumerate(client_peaks):
        for usage in (peak // 2 + 1, peak):
            generator.choice(sketches).record_usage(f"ip:{FIRST_ADDRESS + index}", usage)
    return sketches


@pytest.fixture(scope="module")
def distribution(worker_sketches):
    merged_sketch = PeakSketch()
    for sketch in worker_sketches:
        merged_sketch.merge_sketch(PeakSketch.from_json(sketch.to_json()))
    return PeakDistribution(merged_sketch)


def test_sketch_size_is_bounded(worker_sketches):
    assert max(len(sketch.peaks) for sketch in worker_sketches) <= MAX_ENTRIES


def test_client_count_is_estimated_within_12_percent(distribution, client_peaks):
    assert distribution.client_count == pytest.approx(len(client_peaks), rel=0.12)


def test_maximum_peak_is_exact(distribution, client_peaks):
    assert distribution.max_peak == max(client_peaks)


@pytest.mark.parametrize("per_mille", [990, 999])
def test_about_the_expected_number_of_clients_exceed_a_quantile(
    distribution, client_peaks, per_mille
):
    quantile = distribution.get_quantile(per_mille)
    exceeding_count = sum(peak > quantile for peak in client_peaks)
    expected_count = len(client_peaks) * (1000 - per_mille) // 1000
    assert exceeding_count == pytest.approx(expected_count, rel=0.6)
