from models import pretrained


@pretrained.every_way()
def test_pretrained_accuracy(trial, max_drop):
    trial.assert_accuracy(max_drop)
