import copy
import weakref
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import halfproof as hp
from halfproof.tasks.generation import task as generation

pytestmark = pytest.mark.slow

PAD, END, VOCABULARY = 0, 1, 24
IDS = {"pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2, "vocab_size": VOCABULARY}
CONFIGS = {
    "gpt2": hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, initializer_range=0.15, **IDS),
    "llama": hf.LlamaConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        **IDS,
    ),
    "bart": hf.BartConfig(
        d_model=32,
        **{
            f"{side}coder_{name}": size
            for side in ("en", "de")
            for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
        },
        init_std=0.2,
        forced_eos_token_id=None,
        **IDS,
    ),
}


def model_of(kind):
    torch.manual_seed(0)
    auto = hf.AutoModelForSeq2SeqLM if kind == "bart" else hf.AutoModelForCausalLM
    return auto.from_config(copy.deepcopy(CONFIGS[kind])).eval()


def prompts(count=32, left=True):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, VOCABULARY, (count, 8), generator=generator)
    mask = torch.arange(8) < torch.randint(2, 9, (count, 1), generator=generator)
    mask = mask.flip(1) if left else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def case_of(kind="llama", inputs=None, model=None, task=None, **options):
    data = [(inputs or prompts(left=kind != "bart"), None)]
    return hp.Case(kind, model or model_of(kind), data, task or hp.Generation(10), **options)


class Fp8Cache(hf.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        rounded = (each.to(torch.float8_e5m2).to(each.dtype) for each in (keys, values))
        return super().update(*rounded, *args, **kwargs)


def with_generate(change, precision="fp16"):
    def build(model):
        stock = model.half().generate
        model.generate = lambda **inputs: stock(**inputs | change())
        return model

    return hp.Candidate("changed", precision, build)


@pytest.mark.parametrize("kind", CONFIGS)
def test_padding_and_early_ends_leave_fp32_equal_to_its_replay(kind):
    case = case_of(kind)
    config, inputs = case.model.generation_config, case.data[0][0]
    made = case.model.generate(**inputs, max_new_tokens=10, min_new_tokens=10)[:, -10:]
    config.eos_token_id = int(made[0, 3])
    ends = (made == config.eos_token_id).long()
    config.suppress_tokens, generated = [END], int((ends.cumsum(1) == ends).sum())
    assert 32 < generated < 300
    result = hp.check_accuracy(case, "fp32")
    assert result.verdict == "pass"
    assert result.metrics["kl"].value < 1e-6
    assert f"of {generated} generated" in result.reason


def test_the_kl_is_that_of_the_candidates_own_tokens():
    model, ids = model_of("llama"), torch.tensor([[5, 6, 7]])
    options = {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
    low = copy.deepcopy(model).bfloat16().generate(ids, **options)
    fp32 = model(low.sequences).logits[0, 2:-1].detach().double().log_softmax(1)
    own = torch.cat(low.logits).double().log_softmax(1)
    expected = F.kl_div(own, fp32, log_target=True, reduction="batchmean")
    case = hp.Case("one", model, [(ids, None)], hp.Generation(10))
    result = hp.check_accuracy(case, "bf16", mode="cast")
    assert result.metrics["kl"].value == pytest.approx(float(expected), rel=0.01)
    assert result.cause == "too-few-examples"


@pytest.mark.parametrize(("kind", "mode"), [("llama", "pretrained"), ("bart", "autocast")])
def test_a_healthy_model_passes(kind, mode):
    result = hp.check_accuracy(case_of(kind), "bf16", mode=mode)
    assert result.verdict == "pass"
    assert result.low_precision_share > 0.95
    assert list(result.metrics) == ["kl", "same_top_token", "ties", "length_ratio"]


def test_a_lossy_cache_fails_and_shows_its_texts():
    task = hp.Generation(10, decode=lambda ids: "".join(chr(97 + each) for each in ids))
    result = hp.check_accuracy(case_of(task=task), with_generate(lambda: {"cache": Fp8Cache()}))
    assert (result.verdict, result.cause) == ("fail", "accuracy")
    assert "before the precision" not in result.reason
    assert any("' became '" in each.change for each in result.changed_examples)


def test_harm_to_a_few_long_prompts_fails_their_slice():
    def flatter_when_long(model):
        stock = model.generate

        def generate(**inputs):
            scale = 0.6 if inputs["input_ids"].shape[1] > 16 else 1
            with model.lm_head.register_forward_hook(lambda _, __, logits: scale * logits):
                return stock(**inputs)

        model.generate = generate
        return model

    draw = torch.Generator().manual_seed(0)
    sizes = [(12, 20), (200, 8)]
    data = [(torch.randint(3, VOCABULARY, size, generator=draw), None) for size in sizes]
    case = hp.Case("long", model_of("llama"), data, hp.Generation(4, max_kl=0.012))
    result = hp.check_accuracy(case, hp.Candidate("flatter", "fp32", flatter_when_long))
    assert result.metrics["kl"].value < 0.012
    assert result.verdict == "fail"
    assert "length 17 to 32" in result.reason


def test_a_cache_that_is_lossy_in_fp32_too_is_not_put_down_to_precision():
    case = case_of(call=lambda model, **inputs: model.generate(**inputs, cache=Fp8Cache()))
    result = hp.check_accuracy(case, "fp16")
    assert result.verdict == "fail"
    assert "before the precision" in result.reason


def test_a_candidate_that_cuts_its_texts_short_fails_and_cannot_be_timed():
    case, short = case_of(), with_generate(lambda: {"max_new_tokens": 3, "min_new_tokens": 0})
    result = hp.check_accuracy(case, short)
    assert result.verdict == "fail"
    assert "as long as FP32's" in result.reason
    assert "3 of the 10 tokens" in hp.check_speed(case, short, budget=0.01).reason


def test_speed_is_in_tokens_and_no_text_ends_early():
    made = []

    def counting(model, **inputs):
        made.append(model.generate(**inputs))
        return made[-1]

    result = hp.check_speed(case_of(call=counting), "fp32", budget=0.01)
    assert made[-1].shape == (32, 18)
    assert END not in made[-1]
    assert result.unit == "tokens"
    assert result.throughput.value * torch.tensor(result.samples).quantile(0.5) == pytest.approx(
        320
    )


def test_a_timing_that_is_too_slow_generates_fewer_tokens_but_at_least_eight():
    task = hp.Generation(max_new_tokens=20)
    shorter = task.with_half_the_work()
    assert (task.max_new_tokens, shorter.max_new_tokens) == (20, 10)
    assert shorter.with_half_the_work() is None


def test_only_one_batch_of_logits_is_alive_at_a_time():
    alive = []

    def generate(model, **inputs):
        assert not any(each() is not None for each in alive)
        generated = model.generate(**inputs)
        alive.extend(map(weakref.ref, getattr(generated, "logits", ())))
        return generated

    case = hp.Case(
        "many", model_of("gpt2"), [(prompts(4), None)] * 3, hp.Generation(4), call=generate
    )
    assert hp.check_accuracy(case, "fp16", mode="cast").examples == 12
    assert len(alive) >= 24


def test_a_text_that_both_sides_write_is_replayed_once(monkeypatch):
    def with_a_ban(model):
        model.generation_config.suppress_tokens = [5]
        return model

    replay = Mock(wraps=generation._replay)
    monkeypatch.setattr(generation, "_replay", replay)
    inputs = prompts(8)
    hp.check_accuracy(case_of(inputs=inputs), hp.Candidate("banned", "fp32", with_a_ban))
    written = model_of("llama").generate(**inputs, max_new_tokens=10)[:, 8:]
    differing = int((written == 5).any(1).sum())
    assert 0 < differing < 8
    # FP32 runs its first batch twice, to show that it repeats itself.
    assert replay.call_count == 2 * 8 + differing


class Overflowing(nn.Module):
    def forward(self, x):
        return (x * 1e5) / 1e5


def test_diagnosis_finds_a_module_that_overflows():
    model = model_of("llama")
    model.model.norm = nn.Sequential(model.model.norm, Overflowing())
    found = hp.diagnose(case_of(model=model), "fp16", mode="cast")
    assert found.result.cause == "nonfinite"
    assert list(found.plan.keep_fp32) == ["model.norm.1"]
    assert found.confirmation.verdict == "pass"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": prompts(left=False)}, "padded on the right"),
        ({"inputs": prompts() | {"num_beams": 4}}, "sets num_beams itself"),
        ({"inputs": {"inputs_embeds": torch.zeros(2, 3, 32)}}, "as input_ids"),
        ({"model": nn.Linear(2, 2)}, "has no generate"),
    ],
)
def test_what_cannot_be_judged_is_named(options, message):
    with pytest.raises(hp.UsageError, match=message):
        hp.check_accuracy(case_of(**options), "bf16")


def test_a_language_model_reports_kl_and_the_top_token():
    model, inputs = model_of("gpt2"), prompts(left=False)
    targets = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    case = hp.Case("text", model, [(inputs, targets)], hp.LanguageModel())
    metrics = hp.check_accuracy(case, "bf16", mode="cast").metrics
    counted = targets[:, 1:] != -100
    fp32, low = (
        each(**inputs).logits[:, :-1][counted].detach().double().log_softmax(1)
        for each in (model, copy.deepcopy(model).bfloat16())
    )
    kl = F.kl_div(low, fp32, log_target=True, reduction="batchmean")
    assert metrics["kl"].value == pytest.approx(float(kl), rel=0.01)
    same = (fp32.argmax(1) == low.argmax(1)).double().mean()
    assert metrics["same_top_token"].value == pytest.approx(float(same))
    assert [name for name, score in metrics.items() if score.limit] == ["perplexity"]


def test_a_banned_favourite_does_not_hide_the_choice_among_the_rest():
    model = model_of("llama")
    model.lm_head = nn.Linear(32, VOCABULARY)
    model.lm_head.bias.data.fill_(200)[5] = 216  # BF16 cannot resolve the others there
    assert hp.check_accuracy(case_of(model=model), "bf16").metrics["kl"].value < 1e-4
    model.generation_config.suppress_tokens = [5]
    assert hp.check_accuracy(case_of(model=model), "bf16").cause == "accuracy"
    assert hp.check_accuracy(case_of(model=model), "fp32")
