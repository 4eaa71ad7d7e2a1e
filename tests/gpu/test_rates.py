"""How measured rates divide weights in RAM between the CPU and uploads."""

import pytest

from flashstream.kernels.cuda.rates import OffloadRates


def test_both_sides_finish_a_large_product_together():
    rates, nbytes = OffloadRates(), 100_000_000
    fraction = rates.compute_cpu_fraction(nbytes, row_count=1)
    cpu_s = rates.estimate_cpu_s(fraction * nbytes) + rates.cpu_latency_s
    assert cpu_s == pytest.approx(rates.estimate_upload_s((1 - fraction) * nbytes), rel=0.01)


@pytest.mark.parametrize(
    ("nbytes", "row_count", "expected"), [(50_000, 1, 0), (3_000_000, 1, 1), (100_000_000, 512, 0)]
)
def test_small_products_and_prefills_take_one_side(nbytes, row_count, expected):
    assert OffloadRates().compute_cpu_fraction(nbytes, row_count) == expected


@pytest.mark.parametrize(("row_count", "elapsed_s"), [(1, 1e-3), (1, 1e-1), (4, 1e-3), (32, 1)])
def test_cpu_estimate_converges_to_the_samples(row_count, elapsed_s):
    rates = OffloadRates()
    for _ in range(100):
        rates.add_cpu_sample(1e8, row_count, elapsed_s)
    assert rates.estimate_cpu_s(1e8, row_count) == pytest.approx(elapsed_s, rel=0.01)


def test_one_outlier_changes_the_estimate_little():
    (rates := OffloadRates()).add_cpu_sample(1e8, 1, elapsed_s=10)
    assert rates.estimate_cpu_s(1e8) < 1.5 * OffloadRates().estimate_cpu_s(1e8)
