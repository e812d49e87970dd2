"""Loops that are right must pass, however they are written."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import DTYPES, MODELS, OPTIMIZERS, autocast, batches, digits, mlp, train, training
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

import halfproof as hp

pytestmark = pytest.mark.slow


def passes(function, precision="bf16"):
    loop = function if isinstance(function, hp.Training) else hp.Training("digits", function)
    result = hp.check_training(loop, precision)
    assert result, str(result)
    return result


def loss_of(model, batch, precision):
    with autocast(precision):
        return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", MODELS)
def test_each_kind_of_model(model, optimizer):
    result = passes(training(MODELS[model], OPTIMIZERS[optimizer]))
    assert result.low_precision_share > 0.8
    assert result.left_out == (("1.bias", "4.bias") if model == "cnn" else ())


def test_the_function_runs_once_for_each_precision():
    calls = []
    result = passes(lambda precision: (calls.append(precision), train(precision)), "fp16")
    assert calls == ["fp32", "fp16"]
    assert [loss.value for loss in result.losses] == pytest.approx(
        [loss.fp32 for loss in result.losses], rel=0.01
    )
    assert (len(result.losses), result.steps, result.skipped_steps) == (12, 12, 0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("holds_schedule", [False, True])
def test_a_scaler_may_skip_its_first_steps(fused, holds_schedule):
    def loop(precision):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=15)
        scaler = torch.amp.GradScaler("cpu", 2.0**22, enabled=precision == "fp16")
        for batch in batches(14):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, batch, precision)).backward()
            scale = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            if not holds_schedule or scaler.get_scale() >= scale:
                schedule.step()

    result = passes(loop, "fp16")
    assert result.skipped_steps >= 3
    assert result.metrics["update_error"].value < 0.005


def test_master_weights_and_a_scaler_written_by_hand():
    def loop(precision):
        master, scale = mlp(), 2.0**21 if precision == "fp16" else 1
        model = copy.deepcopy(master).to(DTYPES[precision])
        optimizer = torch.optim.Adam(master.parameters())
        for x, y in batches(14):
            model.load_state_dict(master.state_dict())
            model.zero_grad()
            (F.cross_entropy(model(x.to(DTYPES[precision])).float(), y) * scale).backward()
            for kept, low in zip(master.parameters(), model.parameters(), strict=True):
                kept.grad = low.grad.float() / scale
            if all(kept.grad.isfinite().all() for kept in master.parameters()):
                optimizer.step()
            else:
                scale /= 2

    result = passes(loop, "fp16")
    assert (result.skipped_steps > 0, result.losses) == (True, ())


def test_two_models_with_accumulation_frozen_layers_a_warm_up_and_a_checkpoint():
    def loop(precision):
        body, head = mlp(), nn.Linear(10, 10)
        body[0].requires_grad_(False)
        nn.init.zeros_(head.weight)  # so the body's first gradient is zero
        optimizers = torch.optim.Adam(body.parameters()), torch.optim.SGD(head.parameters(), 0.1)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: min(step / 4, 1))
        for number, batch in enumerate(batches(24), 1):
            loss_of(
                lambda x: checkpoint(head, body(x), use_reentrant=True), batch, precision
            ).backward()
            if number % 2 == 0:
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                warm_up.step()
        body.half()  # as for saving

    result = passes(loop)
    assert (result.steps, len(result.losses)) == (12, 24)
    assert {tensor.name for tensor in result.tensors} == {
        f"{layer}.{kind}"
        for layer in ("Sequential.1", "Sequential.3", "Linear")
        for kind in ("weight", "bias")
    }


def test_optimizers_that_take_turns_are_said_to_share_the_steps():
    def loop(precision):
        model = mlp()
        optimizers = [torch.optim.SGD(model[layer].parameters(), 0.05) for layer in (0, 3)]
        for batch in batches(6):
            for optimizer in optimizers:
                model.zero_grad()
                loss_of(model, batch, precision).backward()
                optimizer.step()

    assert passes(loop).reason.startswith("after 12 steps shared among 2 optimizers,")


def test_sparse_gradients():
    def loop(precision):
        model = nn.Sequential(nn.Embedding(40, 2, sparse=True), nn.Flatten(), nn.Linear(128, 10))
        sparse = torch.optim.SparseAdam(list(model[0].parameters()))
        dense = torch.optim.Adam(model[2].parameters())
        for x, y in batches(12):
            model.zero_grad()
            loss_of(model, ((16 * x).long(), y), precision).backward()
            sparse.step()
            dense.step()

    assert "0.weight" in {tensor.name for tensor in passes(loop).tensors}


def test_a_closure_that_is_called_many_times_a_step():
    def loop(precision):
        model, batch = nn.Linear(64, 10), batches(1, 256)[0]
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.05, max_iter=2)

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, batch, precision) + 0.5 * model.weight.square().sum()
            loss.backward()
            return loss

        for _ in range(4):
            optimizer.step(closure)

    assert passes(loop, "fp16").steps == 4


def test_a_wrapper_that_fires_the_hooks_twice():
    class Logged(torch.optim.AdamW):
        def step(self):
            return super().step()

    torch.optim.AdamW(mlp().parameters())  # which hooks the parent's step too
    twice, once = passes(training(mlp, Logged)), passes(training())
    assert (twice.steps, twice.metrics) == (12, once.metrics)


def test_noise_that_is_drawn_in_the_low_precision():
    def build():
        model = mlp()
        model[0].register_forward_hook(lambda _, x, y: y + torch.randn_like(y) * torch.rand_like(y))
        return model

    passes(training(build))


def test_a_tensor_with_no_true_gradient_in_a_part_that_stays_fp32():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.last = mlp(), nn.Sequential(nn.Linear(10, 10), nn.BatchNorm1d(10))

        def forward(self, x):
            x = self.body(x).relu().float()
            with torch.autocast("cpu", enabled=False):
                return self.last(x)

    assert passes(training(Normed), "fp16").left_out == ("last.0.bias",)


def test_a_model_that_is_kept_but_reloaded():
    model = mlp()
    weights = copy.deepcopy(model.state_dict())
    passes(training(lambda: (model.load_state_dict(weights), model)[1]))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_model_is_compiled_in_every_step(backend):
    def build():
        def compiler(graph, inputs):
            compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)

            def call(*inputs):
                calls.append(torch.is_autocast_enabled("cpu"))
                return compiled(*inputs)

            return call

        return torch.compile(mlp(), backend=compiler)

    calls = []
    torch.compiler.reset()
    result = passes(training(build))
    assert calls == [False] * 12 + [True] * 12
    assert result.audit == passes(training()).audit
    assert {tensor.name for tensor in result.tensors} == set(mlp().state_dict())


def test_matmuls_that_the_compiler_generated_are_audited_in_a_run_of_their_own():
    def opaque(graph, inputs):
        def call(*inputs):
            with _disable_current_modes():
                return graph(*inputs)

        return call

    def loop(precision):
        model = nn.Linear(64, 10)
        compiled = torch.compile(model, backend=opaque)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches(5):
            loss = loss_of(compiled, batch, precision)
            with _disable_current_modes():
                loss.backward()
            optimizer.step()

    torch.compiler.reset()
    assert passes(loop).low_precision_share == 1


def test_quantised_optimizer_state():
    optim = pytest.importorskip("torchao.optim")

    def build():
        return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))

    with torch.compiler.set_stance("force_eager"):  # or torchao compiles its step
        passes(training(build, optim.AdamW8bit, steps=4))


def test_accelerate():
    accelerate = pytest.importorskip("accelerate")

    def loop(precision):
        mixed = "no" if precision == "fp32" else precision
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision=mixed, gradient_accumulation_steps=2
        )
        model = mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for x, y in batches(20):
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()

    assert passes(loop).steps == 10
    assert not accelerate.state.AcceleratorState._shared_state


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Digits(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mlp()

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def loop(precision):
        mixed = {"fp32": "32-true", "bf16": "bf16-mixed"}[precision]
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision=mixed,
            max_epochs=1,
            accumulate_grad_batches=2,
            barebones=True,
        )
        trainer.fit(Digits(), torch.utils.data.DataLoader(batches(20), batch_size=None))

    result = passes(loop)
    assert (result.steps, result.tensors[0].name[:6]) == (10, "model.")


def test_hugging_faces_trainer(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    # It would take the suite's folder of that name for the library.
    monkeypatch.setattr("transformers.trainer.is_datasets_available", lambda: False)
    data = [
        {"input_ids": (16 * x[24:40]).long(), "labels": y} for x, y in zip(*digits(), strict=True)
    ]
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        num_labels=10,
    )

    def loop(low_weights, precision):
        model = transformers.BertForSequenceClassification(config)
        is_low = precision == "bf16"
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=10,
            per_device_train_batch_size=64,
            bf16=is_low,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
        )
        model = model.bfloat16() if is_low and low_weights else model
        transformers.Trainer(model, arguments, train_dataset=data).train()

    assert "bert.encoder.layer.0.attention.self.key.bias" in passes(partial(loop, False)).left_out
    assert (
        hp.check_training(hp.Training("bert", partial(loop, True)), "bf16").cause == "lost-updates"
    )
