import halfproof as hp
from models.cases import CASES


@hp.parametrize(*CASES)
def test_accuracy(trial, max_drop):
    trial.assert_accuracy(max_drop)
