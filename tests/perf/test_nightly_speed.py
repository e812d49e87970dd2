from models import pretrained


@pretrained.every_way(timed=True)
def test_pretrained_speed(trial, benchmark, min_speedup):
    trial.assert_speedup(benchmark, min_speedup, budget=30)
