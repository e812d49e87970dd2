import joblib

from models.cases import every_way

THREADS = (1, min(4, joblib.cpu_count(only_physical_cores=True)))


@every_way(threads=THREADS)
def test_speed(trial, benchmark, min_speedup):
    trial.assert_speedup(benchmark, min_speedup)
