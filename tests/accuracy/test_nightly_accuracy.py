from dataclasses import replace

import halfproof as hp
from models import pretrained


@hp.parametrize(*(replace(pretrained.case(name), skip_emulated=True) for name in pretrained.NAMES))
def test_pretrained_accuracy(trial, max_drop):
    trial.assert_accuracy(max_drop)
