import pytest

import halfproof as hp
from benchmarks.task_cost import JOBS


@pytest.mark.parametrize("job", JOBS)
def test_a_candidate_is_judged_as_the_mode_that_does_the_same(job):
    case = job(4)
    stock = hp.check_accuracy(case, "bf16", mode="autocast")
    plan = hp.Plan("bf16", "autocast")
    candidate = hp.check_accuracy(case, hp.Candidate("mine", "bf16", plan.apply))
    assert candidate.low_precision_share > 0.9
    assert candidate.metrics == stock.metrics
