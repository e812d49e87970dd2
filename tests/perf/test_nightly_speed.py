from dataclasses import replace

import halfproof as hp
from models import pretrained


@hp.parametrize(
    *(replace(pretrained.case(name, timed=True), skip_emulated=True) for name in pretrained.NAMES)
)
def test_pretrained_speed(trial, benchmark, min_speedup):
    trial.assert_speedup(benchmark, min_speedup)
