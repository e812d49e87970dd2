import pytest

import halfproof as hp
from models import fine_tuning


@pytest.mark.cpu
@hp.parametrize(fine_tuning.gru_ner, fine_tuning.bert_ner)
def test_training(trial):
    trial.assert_training()
