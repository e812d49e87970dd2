from models.cases import every_way


@every_way()
def test_accuracy(trial, max_drop):
    trial.assert_accuracy(max_drop)
