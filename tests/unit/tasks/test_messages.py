"""How a score and its interval are put in words."""

import pytest

from halfproof.stats.counts import ACCURACY
from halfproof.stats.paired import Interval
from halfproof.stats.regression import MAE
from halfproof.tasks.judging import judge_metric


def reason(metric, fp32, low, lower, upper, spread=0.0):
    interval = Interval(metric.sign * (fp32 - low), lower, upper, 100, spread, 0.01)
    return judge_metric(metric, fp32, low, interval, 0.01)[1].reason


@pytest.mark.parametrize(
    ("low", "lower", "upper", "move", "harm"),
    [
        (0.87, 0.02, 0.04, "fell from 0.9000 to 0.8700", "The drop is 0.0300 (0.0200 to 0.0400)"),
        (0.899, -0.003, 0.005, "fell from 0.9000 to 0.8990", "The drop is 0.0010 (at most 0.0050)"),
        (0.0, 0.8, 1.02, "fell from 0.9000 to 0.0000", "The drop is 0.9000 (at least 0.8000)"),
        (0.9, -0.003, 0.003, "stayed at 0.9000", "The true drop could be up to 0.0030"),
        (0.902, -0.006, 0.002, "rose from 0.9000 to 0.9020", "The true drop could be up to 0.0020"),
        (0.95, -0.06, -0.04, "rose from 0.9000 to 0.9500", "The examples rule out any drop"),
    ],
)
def test_a_message_has_no_negative_or_impossible_drop(low, lower, upper, move, harm):
    assert reason(ACCURACY, 0.9, low, lower, upper).startswith(f"accuracy {move}.\n{harm}")


@pytest.mark.parametrize(
    ("low", "lower", "upper", "spread", "proven", "remedy"),
    [
        (0.9, -0.03, 0.03, 0, "none of 100 answers got better or worse, so accuracy", "Proving"),
        (0.895, -0.02, 0.04, 1e-4, "accuracy is worse by at most 0.0400.", "Proving"),
        (0.87, 0.005, 0.07, 3e-4, "accuracy is worse by at least 0.0050 and", "The change"),
        (0.6, -0.7, 1.3, 0.3, "there is too little data to say", "The change seen is over"),
    ],
)
def test_an_inconclusive_verdict_leads_with_what_is_proven(
    low, lower, upper, spread, proven, remedy
):
    first, second = reason(ACCURACY, 0.9, low, lower, upper, spread).splitlines()
    assert first.startswith(proven)
    assert second.startswith(remedy)


def test_a_move_too_small_to_print_is_not_called_a_rise():
    assert reason(MAE, 0.0160562, 0.01605621, -8e-5, 8e-5) == (
        "mae stayed at 0.0160562.\nThe true rise could be up to 0.50%; the limit is 1.00%."
    )


def test_an_error_that_improves_is_said_to_fall():
    assert reason(MAE, 2.0, 1.995, -0.015, 0.005) == (
        "mae fell from 2 to 1.995.\nThe true rise could be up to 0.25%; the limit is 1.00%."
    )


def test_a_small_bound_is_not_printed_as_zero():
    assert "could be up to 0.0012%;" in reason(MAE, 1.0, 1.0, -1.2e-5, 1.2e-5)
