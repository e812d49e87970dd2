from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from clockwork import Clock
from torch import nn

import halfproof as hp
from halfproof.stats.speed import judge_speed


@pytest.fixture
def clock(monkeypatch):
    return Clock().install(monkeypatch)


def test_a_faster_candidate_passes_at_the_first_look(clock):
    result = hp.check_speed(clock.case(0.02, 0.01), "bf16", min_speedup=1.5, threads=3)
    row = result.to_dict()
    assert (row["verdict"], row["threads"], len(row["samples"])) == ("pass", 3, 10)
    assert row["speedup"] == pytest.approx({"value": 2, "lower": 2, "upper": 2, "limit": 1.5})
    assert row["throughput"] == pytest.approx({"native_fp32": 2500, "fp32": 2500, "value": 5000})
    assert {threads for _, _, threads in clock.calls} == {3}


def test_samples_are_taken_in_abba_order(clock):
    hp.check_speed(clock.case(0.02, 0.01), "bf16")
    order = "".join("A" if dtype == torch.float32 else "B" for dtype, _, _ in clock.calls)
    assert order[:-2].endswith("ABBA" * 5)  # the last two calls count memory


@pytest.mark.parametrize(
    ("seconds", "turns"),
    [(0.02, "A1 B1 B2 A2 A3 B3 B4 A4"), (0.006, "A1 A3 B1 B3 B2 B4 A2 A4")],
)
def test_the_sides_take_turns_within_a_pass_but_for_10_ms_at_least(clock, seconds, turns):
    batches = [(torch.ones(size, 4), None) for size in (1, 2, 3, 4)]
    case = replace(clock.case(seconds, seconds / 2), data=batches, timed_batches=4)
    result = hp.check_speed(case, "bf16")
    calls = [f"{'A' if dtype == torch.float32 else 'B'}{size}" for dtype, size, _ in clock.calls]
    assert calls[-18:-10] == turns.split()
    assert result.baseline_samples == pytest.approx([4 * seconds] * 10)
    assert result.samples == pytest.approx([2 * seconds] * 10)


def test_a_slower_candidate_fails(clock):
    result = hp.check_speed(clock.case(0.02, 0.025), "bf16", min_speedup=0.9)
    assert (result.verdict, result.cause) == ("fail", "slow")
    assert "the speed-up is 0.80x (0.80 to 0.80) over 10 pairs; the limit is 0.9" in str(result)


def test_a_ratio_at_the_limit_is_inconclusive_after_160_pairs(clock):
    result = hp.check_speed(clock.case(0.02, cycle([0.019, 0.021]).__next__), "bf16")
    assert (result.verdict, result.cause, len(result.samples)) == ("inconclusive", "noisy", 160)


@pytest.mark.parametrize(
    ("seconds", "pairs", "lower"),
    [([0.0102] + [0.01] * 9, 10, 1.96), ([0.016] + [0.01] * 9, 20, 2), ([0.016, 0.01], 40, 1.25)],
)
def test_a_wide_interval_is_narrowed_for_up_to_40_pairs(clock, seconds, pairs, lower):
    result = hp.check_speed(clock.case(0.02, cycle(seconds).__next__), "bf16")
    assert (result.verdict, len(result.samples)) == ("pass", pairs)
    assert result.speedup.lower == pytest.approx(lower, abs=0.01)


def test_a_slow_model_that_less_work_does_not_speed_up_gets_no_verdict(clock):
    result = hp.check_speed(clock.case(4.0, 1.0), "bf16", budget=15)
    assert (result.cause, result.speedup.lower) == ("noisy", None)


def test_a_slow_model_times_fewer_batches_and_keeps_their_size(clock):
    case = clock.case(2.0, 1.0)
    result = hp.check_speed(replace(case, data=case.data * 8, timed_batches=8), "bf16")

    assert (result.verdict, result.cut_short, result.examples) == ("pass", True, 50)
    assert result.throughput.value == pytest.approx(50)
    assert "cut from 400 examples in 8 batches to 50 examples in one batch" in str(result)
    assert {size for _, size, _ in clock.calls} == {50}


def test_one_slow_batch_is_split_to_fit_the_budget(clock):
    case = clock.case(lambda: 0.2 * clock.size, lambda: 0.1 * clock.size)
    result = hp.check_speed(case, "bf16")

    assert (result.verdict, result.examples) == ("pass", 12)
    assert sum(result.samples + result.baseline_samples) <= 60


@pytest.mark.parametrize(("whole", "part"), [(0.3, 0.1), (0.1, 0.3)])
def test_a_speedup_that_only_a_smaller_batch_shows_is_no_verdict(clock, whole, part):
    def low():
        return clock.size * (whole if clock.size == 50 else part)

    result = hp.check_speed(clock.case(lambda: 0.2 * clock.size, low), "bf16")
    assert result.cause == "noisy"
    assert f"one timing of all of it gave {0.2 / whole:.2f}x" in result.reason


def test_a_model_that_fits_its_budget_is_timed_whole(clock):
    result = hp.check_speed(clock.case(3.0, 2.0), "bf16")
    assert (result.verdict, result.cut_short, result.examples) == ("pass", False, 50)


def test_tuning_is_never_credited_to_the_precision(clock):
    case = clock.case(0.06, 0.06, tuning=3)
    low = hp.check_speed(case, "bf16", backend="onednn", min_speedup=1.2)
    assert (low.cause, low.speedup.value) == ("slow", pytest.approx(1))
    assert low.throughput.value == pytest.approx(3 * low.throughput.native_fp32)
    tuned = hp.check_speed(case, "fp32", backend="onednn")
    assert (tuned.verdict, tuned.speedup.value) == ("pass", pytest.approx(3))


def test_native_fp32_only_reports_its_throughput(clock):
    result = hp.check_speed(clock.case(0.001, 1), "fp32")
    assert (result.speedup, result.throughput.value) == (None, pytest.approx(50_000))


def test_an_emulated_precision_is_shown_on_a_small_batch_and_never_judged(monkeypatch):
    clock = Clock().install(monkeypatch, native=False)
    result = hp.check_speed(clock.case(0.02, 0.01), "bf16")
    assert (result.verdict, result.cause) == ("skipped", "no-hardware")
    assert (result.speedup.value, result.speedup.lower) == (pytest.approx(2), None)
    *timed, for_memory = (size for dtype, size, _ in clock.calls if dtype == torch.bfloat16)
    assert (set(timed), for_memory) == ({2}, 50)


def test_fp32_in_disguise_cannot_pass_as_no_slower(clock):
    class Disguised(nn.Linear):
        @torch.autocast("cpu", enabled=False)
        def forward(self, x):
            return super().forward(x)

    case = hp.Case("disguised", Disguised(4, 4), [(torch.ones(2, 4), None)], hp.Outputs())
    assert hp.check_speed(case, "bf16", min_speedup=0.9).cause == "not-low-precision"


def noisy_pairs(random, ratio):
    """Timings with jitter, and bursts of load that last for several samples."""
    load = np.repeat(np.where(random.random(50) < 0.2, 2.0, 1.0), 7)[:320].reshape(160, 2)
    return (load * random.lognormal(0, 0.03, (160, 2)) * (ratio, 1)).tolist()


@pytest.mark.parametrize(
    ("ratio", "verdict", "least", "most"),
    [(1.0, "fail", 0, 0), (0.9, "fail", 0.99, 1), (0.95, "pass", 0, 0.05)],
)
@pytest.mark.parametrize("widest", [1.12, np.inf])
def test_error_rates_under_bursty_load(ratio, verdict, least, most, widest):
    random = np.random.default_rng(0)
    races = (noisy_pairs(random, ratio) for _ in range(1000))
    verdicts = [judge_speed(race, 0.95, widest)[0].verdict for race in races]
    assert least <= verdicts.count(verdict) / 1000 <= most
