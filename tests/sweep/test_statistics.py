import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from hybridkv_checks.sweep import statistics
from hybridkv_checks.sweep.accuracy import (
    PairedCounts,
    count_drafts,
    rule_on_accuracy,
    rule_on_drafts,
)


def ruling(questions, right, lost, gained, others=0, **fields):
    tally = PairedCounts(questions=questions, right=right, lost=lost, gained=gained, **fields)
    healthy = PairedCounts(questions=questions, right=right, lost=0, gained=0)
    return rule_on_accuracy([tally, *[healthy] * others], 0.03)[0]


def test_mcnemar_is_exact_and_one_sided():
    assert statistics.drop_p_value(5, 0) == pytest.approx(1 / 32)
    assert statistics.drop_p_value(5, 1) == pytest.approx(7 / 64)
    assert statistics.drop_p_value(0, 50) == statistics.drop_p_value(0, 0) == 1


def test_holm_steps_down_and_keeps_the_order():
    assert statistics.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(
    ("lost", "gained", "questions"), [(66, 60, 1319), (14, 1, 200), (3, 7, 16)]
)
def test_tango_limits_are_where_the_score_test_just_rejects(lost, gained, questions):
    """With the nuisance parameter found by search, and not by the closed form."""
    for limit in statistics.difference_interval(lost, gained, questions):

        def unlikeliness(q, d=limit):
            cells = np.array([q, q + d, 1 - 2 * q - d])
            return -np.log(cells) @ [lost, gained, questions - lost - gained]

        bounds = (max(0, -limit) + 1e-12, (1 - limit) / 2 - 1e-12)
        q = optimize.minimize_scalar(unlikeliness, bounds=bounds, options={"xatol": 1e-12}).x
        spread = np.sqrt(questions * (2 * q + limit * (1 - limit)))
        z = abs(gained - lost - questions * limit) / spread
        assert z == pytest.approx(stats.norm.ppf(0.975), abs=1e-4)


@settings(max_examples=60)
@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 40))
def test_the_interval_holds_its_estimate(lost, gained, same):
    questions = max(lost + gained + same, 1)
    low, high = statistics.difference_interval(lost, gained, questions)
    assert -1 <= low <= (gained - lost) / questions <= high <= 1
    assert low < high


def test_a_drop_fails_and_a_gain_does_not():
    assert ruling(1319, 1000, 86, 46).status == "fail"
    assert ruling(1319, 1000, 46, 86).status == "confirmed"


def test_more_rows_need_a_clearer_drop():
    assert ruling(1319, 1000, 78, 54).status == "fail"
    assert ruling(1319, 1000, 78, 54, others=7).status == "unconfirmed"


def test_equal_answers_confirm_nothing_when_few_or_near_zero():
    assert ruling(1319, 1000, 0, 0).status == "confirmed"
    assert ruling(50, 40, 0, 0).status == "unconfirmed"
    assert ruling(1319, 20, 0, 0).status == "unconfirmed"


def test_the_band_fails_only_an_interval_wholly_below_it():
    assert ruling(1319, 870, 0, 0, expected=0.77).below_band
    assert not ruling(1319, 930, 0, 0, expected=0.77).below_band
    assert not ruling(1319, 1300, 0, 0, expected=0.77).below_band


def test_the_smallest_visible_drop_is_the_first_that_fails():
    lost = round(ruling(200, 100, 4, 4).smallest_visible_drop * 200) + 4
    assert ruling(200, 100, lost, 4).dropped
    assert not ruling(200, 100, lost - 1, 4).dropped
    assert ruling(16, 2, 0, 0).smallest_visible_drop is None


def test_the_placeholders_of_ds_first_step_are_no_drafts():
    plain = count_drafts([0, 3, 1], [3, 3, 3], resumed=False)
    assert count_drafts([0, 0, 3, 1], [3, 3, 3, 3], resumed=True) == plain == (4, 9)
    assert count_drafts([2, 0], [3, 3], resumed=True) == (2, 6)
    assert count_drafts([], [], resumed=True) == (0, 0)


def test_drafts_fail_on_the_known_case_and_not_on_noise():
    rng = np.random.default_rng(0)

    def arm(rate):
        return [(int(rng.binomial(100, rate)), 100) for _ in range(200)]

    assert rule_on_drafts(arm(0.41), arm(0.29), 0.03).status == "fail"
    assert {rule_on_drafts(arm(0.41), arm(0.41), 0.03).status for _ in range(20)} == {"confirmed"}
    assert rule_on_drafts(arm(0.41), [(0, 0)] * 200, 0.03).status == "fail"
    assert rule_on_drafts([(25, 50)] * 3, [(24, 50)] * 3, 0.03).status == "unconfirmed"
    assert rule_on_drafts([(25, 50)] * 2, [(25, 50)] * 2, 0.03).status == "unconfirmed"
    assert rule_on_drafts([(0, 0)] * 200, arm(0.41), 0.03) is None
