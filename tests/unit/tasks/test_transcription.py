"""Word error rate."""

import math

import jiwer
import numpy as np
import pytest
import torch
from scripted import judged
from specimens import SPECIMENS
from torch import nn

import halfproof as hp
from halfproof.candidates.configuration import Configuration
from halfproof.check.accuracy import run_accuracy
from halfproof.check.fp32_cache import Fp32Cache
from halfproof.record.formatting import metric_name

SAID = ["the cat sat down", "on a mat"] * 300
HEARD = ["the cat sat town", "on a a mat", "the sat down", *SAID[3:]]


def transcribed(fp32, low, said=SAID, **keywords):
    return judged(hp.Transcription(**keywords), fp32, low, said, torch.arange(len(fp32)))


@pytest.mark.parametrize(("lost", "verdict"), [(0, "pass"), (6, "inconclusive"), (24, "fail")])
def test_the_rate_is_jiwers(lost, verdict):
    low = HEARD[: 600 - lost] + [""] * lost
    result = transcribed(HEARD, low)
    score = result.metrics["wer"]
    assert (result.verdict, result.changed, metric_name(result, "wer")) == (verdict, lost, "WER")
    assert (score.fp32, score.value) == pytest.approx([jiwer.wer(SAID, x) for x in (HEARD, low)])


def test_case_counts_unless_it_is_normalised():
    said = [text.upper() for text in SAID]
    assert transcribed(HEARD, HEARD, said).cause == "at-chance"
    for normalize in (str.lower, jiwer.ToLowerCase(), jiwer.wer_standardize):
        result = transcribed(HEARD, [text.title() for text in HEARD], said, normalize=normalize)
        assert (result.verdict, result.changed) == ("pass", 0)


def test_spacing_and_unicode_composition_do_not_count():
    result = transcribed(["caf\u00e9 au lait"], [" cafe\u0301\tau\u00a0lait\n"], ["café au  lait"])
    assert (result.metrics["wer"].value, result.changed) == (0, 0)


def test_text_without_spaces_is_scored_by_the_character():
    said, fp32, low = ([text] * 400 for text in ("今天用 GPU 了", "今日用GPU了", "明日有GPU吗"))
    result = transcribed(fp32, low, said)
    assert (result.verdict, result.metrics["wer"].fp32) == ("fail", pytest.approx(1 / 5))


def test_words_heard_in_silence_are_errors():
    said = [""] * 45 + SAID
    result = transcribed(said, ["thank you"] * 45 + SAID, said)
    assert (result.verdict, result.metrics["wer"].value) == ("fail", pytest.approx(90 / 2100))
    assert result.changed_examples[0].change == (
        "'' became 'thank you' (gold: ''); word errors went from 0 to 2"
    )


def test_a_loop_is_the_worst_example_and_is_allowed_for_again():
    low = [*HEARD[:7], "dog", "the cat sat down" + " down" * 8, *HEARD[9:]]
    result = transcribed(HEARD, low)
    assert [each.index for each in result.changed_examples] == [8, 7]
    assert result.metrics["wer"].value - result.metrics["wer"].fp32 < 0.006
    assert result.verdict == "inconclusive"
    looped = ["the" + " cat" * 100, *HEARD[1:]]
    assert transcribed(looped, looped).verdict == "inconclusive"
    assert transcribed(looped, looped[:500] + [""] * 100).verdict == "fail"


def test_with_no_targets_fp32s_text_is_the_target():
    assert transcribed(HEARD, HEARD, None).verdict == "pass"
    result = transcribed(SAID, ["the"] * 30 + SAID[30:], None)
    assert (result.verdict, result.metrics["wer"].fp32) == ("fail", 0)
    assert "gold" not in str(result)


@pytest.mark.parametrize("text", ["", "thank you"])
def test_one_text_for_every_clip_proves_nothing(text):
    result = transcribed([text] * 600, [text] * 600, None)
    assert (result.cause, result.reason.startswith(f"FP32 answers {text!r}")) == ("at-chance", True)


def test_an_example_with_no_target_is_left_out():
    result = transcribed(np.array(HEARD), ("", *HEARD[1:]), [None, *SAID[1:]])
    assert (result.verdict, result.examples, result.changed) == ("pass", 599, 0)


@pytest.mark.parametrize(
    ("heard", "said", "keywords", "message"),
    [
        (torch.zeros(2, 5), ["a", "b"], {}, "needs a list of strings"),
        (["a", "b"], torch.arange(2), {}, "targets that are strings, not 0"),
        (["a", "b"], ["a", math.nan], {}, "targets that are strings, not nan"),
        (["a", "b"], ["a", "b"], {"normalize": True}, "normalize must be a function"),
        (["a", "b"], ["a", "b"], {"normalize": str.split}, "normalize must return a string"),
    ],
)
def test_misuse_is_named(heard, said, keywords, message):
    with pytest.raises(hp.UsageError, match=message):
        transcribed(heard, heard, said, **keywords)


def spoken(ids):
    return [f"it is {label}" for label in ids.tolist()]


def decode(model, x):
    return spoken(model(x).argmax(1))


def test_a_failure_is_diagnosed():
    specimen = SPECIMENS["offset_cancellation"]
    data = [(inputs, spoken(labels)) for inputs, labels in specimen.batches()[:3]]
    case = hp.Case("speech", specimen.build, data, hp.Transcription(), call=decode)
    diagnosis = hp.diagnose(case, "bf16", mode="cast")
    assert (diagnosis.result.cause, diagnosis.confirmation.verdict) == ("accuracy", "pass")
    assert diagnosis.plan == hp.Plan("bf16", "cast", [specimen.culprit])


class Reader(nn.Module):
    """In FP16 its first layer overflows on a loud clip, and the norm makes that NaN."""

    def __init__(self, decodes):
        super().__init__()
        self.gain, self.norm, self.decodes = nn.Linear(4, 4, bias=False), nn.LayerNorm(4), decodes
        self.gain.weight.data = 100 * torch.eye(4)

    def forward(self, x):
        scores = self.norm(self.gain(x))
        return spoken(scores.argmax(1)) if self.decodes else scores


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("call", [None, decode], ids=["in forward", "in call"])
def test_a_nan_is_not_hidden_by_decoding(call, labelled):
    ids = torch.arange(2000) % 4
    clips = torch.eye(4)[ids]
    clips[7] *= 1000
    data = [(clips, spoken(ids) if labelled else None)]
    case = hp.Case("speech", Reader(call is None), data, hp.Transcription(), call=call)
    assert hp.check_accuracy(case, "bf16", mode="cast").verdict == "pass"
    result = hp.check_accuracy(case, "fp16", mode="cast")
    assert result.metrics["wer"].value < 0.001
    assert (result.cause, [each.index for each in result.changed_examples]) == ("nonfinite", [7])


def test_a_later_check_reuses_fp32s_texts_and_still_finds_a_hidden_nan():
    dtypes = []

    def counted(model, x):
        dtypes.append(x.dtype)
        return decode(model, x)

    clips = torch.eye(4).repeat(20, 1)
    clips[7] *= 1000
    data = [(batch, None) for batch in clips.split(4)]
    case = hp.Case("speech", Reader(False), data, hp.Transcription(), call=counted)
    cache = Fp32Cache()
    run_accuracy(case, Configuration.of("bf16", mode="cast"), 0.01, cache=cache)
    first = dtypes.count(torch.float32)
    result = run_accuracy(case, Configuration.of("fp16", mode="cast"), 0.01, cache=cache)
    assert (result.cause, [each.index for each in result.changed_examples]) == ("nonfinite", [7])
    assert dtypes.count(torch.float32) - first < len(data) / 4 < len(data) < first


def test_scores_may_follow_the_texts():
    scores = torch.zeros(600, 3)
    broken = scores.index_fill(0, torch.tensor([5]), math.nan)
    verdicts = [
        judged(hp.Transcription(), (HEARD, scores), (HEARD, low), SAID).cause
        for low in (scores, broken)
    ]
    assert verdicts == [None, "nonfinite"]
