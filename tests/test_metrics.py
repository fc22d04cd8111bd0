import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from derpll.evaluation import metrics
from derpll.runtime import derive_generator

# Right answers out of 100: a row for each stage, a column for each task.
COUNTS = [[80], [90, 70], [50, 60, 100]]
HISTORY = [[torch.arange(100) < count for count in stage] for stage in COUNTS]


def test_the_metrics_equal_the_values_worked_out_on_paper():
    assert metrics.task_average(HISTORY).value == pytest.approx((0.5 + 0.6 + 1.0) / 3)
    assert metrics.incremental_average(HISTORY).value == pytest.approx((0.8 + 0.8 + 0.7) / 3)
    assert metrics.forgetting(HISTORY).value == pytest.approx(((0.9 - 0.5) + (0.7 - 0.6)) / 2)
    assert metrics.backward_transfer(HISTORY).value == pytest.approx((-0.3 - 0.1) / 2)


def test_one_stage_has_no_forgetting_to_report():
    assert metrics.forgetting(HISTORY[:1]) is None
    assert metrics.backward_transfer(HISTORY[:1]) is None


@given(st.integers(1, 500), st.floats(0, 1))
def test_the_interval_of_an_accuracy_is_wilsons(count, share):
    right = round(share * count)
    estimate = metrics.accuracy(torch.arange(count) < right)
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert estimate == pytest.approx((right / count, *expected), abs=1e-9)


def test_paired_intervals_cover_the_truth_95_times_in_100():
    random, covered = derive_generator(0), 0
    for _ in range(1000):
        first, second = torch.rand(2, 300, generator=random)
        history = [[first < 0.8], [first < 0.6, second < 0.9]]
        _, low, high = metrics.backward_transfer(history)
        covered += low <= -0.2 <= high
    assert 930 <= covered <= 970


def test_images_that_all_agree_still_leave_doubt():
    wrong = torch.zeros(20, dtype=torch.bool)
    assert metrics.task_average([[wrong]]) == pytest.approx(metrics.accuracy(wrong))
