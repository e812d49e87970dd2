from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import halfproof as hp

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
both_decoders = pytest.mark.parametrize(
    "prepare", [lambda crf: crf, lambda crf: hp.optimize(crf, "fp32")], ids=["plain", "fused"]
)


def problem(seed, labels, steps, batch=4):
    torch.manual_seed(seed)
    crf = hp.CRF(labels).requires_grad_(False)
    for parameter in crf.parameters():
        parameter.normal_()
    lengths = torch.randint(0, steps + 1, (batch,))
    lengths[0] = steps
    return crf, torch.randn(batch, steps, labels), torch.arange(steps) < lengths[:, None]


def every_path(crf, emissions):
    def score(path):
        moves = sum(crf.transitions[a, b] for a, b in zip(path, path[1:]))  # noqa: B905, RUF007
        return (
            crf.start[path[0]] + emissions[range(len(path)), path].sum() + moves + crf.end[path[-1]]
        )

    return {p: score(list(p)) for p in product(range(crf.num_labels), repeat=len(emissions))}


@both_decoders
@seeded
@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 4))
def test_decoding_matches_brute_force(prepare, seed, labels, steps):
    crf, emissions, mask = problem(seed, labels, steps)
    for path, scores, live in zip(prepare(crf)(emissions, mask), emissions, mask, strict=True):
        assert (path[~live] == -100).all()
        if live.any():
            paths = every_path(crf, scores[live])
            assert tuple(path[live].tolist()) == max(paths, key=paths.get)


@seeded
@given(st.integers(0, 999), st.sampled_from([5, 16, 63, 64, 65, 130]), st.integers(1, 20))
def test_fused_and_plain_agree_even_on_ties_and_barred_moves(seed, labels, steps):
    crf, emissions, mask = problem(seed, labels, steps, batch=20)
    for parameter in crf.parameters():
        parameter.round_()
    crf.transitions[torch.rand(labels, labels) < 0.3] = -torch.inf
    emissions = emissions.round().bfloat16()
    assert torch.equal(hp.optimize(crf, "bf16")(emissions, mask), crf(emissions, mask))


@seeded
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 4))
def test_the_loss_is_the_negative_log_likelihood(seed, labels, steps):
    crf, emissions, mask = problem(seed, labels, steps)
    gold = torch.randint(labels, mask.shape).masked_fill(~mask, -100)
    total = 0
    for scores, path, live in zip(emissions, gold, mask, strict=True):
        if live.any():
            paths = every_path(crf, scores[live])
            total += torch.stack([*paths.values()]).logsumexp(0) - paths[tuple(path[live].tolist())]
    torch.testing.assert_close(crf.loss(emissions, gold, mask), total / mask.sum())


@both_decoders
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_nonfinite_emission_marks_its_sentence_unless_it_is_padding(prepare, value):
    emissions = torch.tensor([0.0, 1.0]).repeat(2, 3, 1)
    emissions[0, 1, 0] = emissions[1, 2, 0] = value
    mask = torch.tensor([[1, 1, 0], [1, 1, 0]])
    assert prepare(hp.CRF(2))(emissions, mask).tolist() == [[-1, -1, -100], [1, 1, -100]]


@both_decoders
@pytest.mark.parametrize("name", ["start", "transitions", "end"])
def test_a_nan_parameter_marks_every_sentence(prepare, name):
    crf = hp.CRF(3).requires_grad_(False)
    crf.get_parameter(name).view(-1)[1] = torch.nan
    assert prepare(crf)(torch.randn(2, 2, 3)).unique().tolist() == [-1]


@both_decoders
def test_padding_on_the_left_is_refused(prepare):
    with pytest.raises(hp.UsageError, match="Pad on the right"):
        prepare(hp.CRF(2))(torch.zeros(1, 2, 2), torch.tensor([[False, True]]))
