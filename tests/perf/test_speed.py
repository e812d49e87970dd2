import joblib

import halfproof as hp
from models.cases import CASES

THREADS = (1, min(4, joblib.cpu_count(only_physical_cores=True)))


@hp.parametrize(*CASES, threads=THREADS)
def test_speed(trial, benchmark, min_speedup):
    trial.assert_speedup(benchmark, min_speedup)
