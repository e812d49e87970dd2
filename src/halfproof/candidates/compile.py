"""torch.compile over the native backend."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from halfproof.candidates.candidate import Forward, Prepared
from halfproof.candidates.native import Native

# `torch.compile(model)` hands `generate` and other methods to the uncompiled model, and
# `model.compile()` compiles nothing of an nn.Sequential. Freezing lets the compiler convert and
# pack the weights once, as the other backends do.
_COMPILE = 'model.forward = torch.compile(model.forward, options={"freezing": True})'


class NotCompiledError(RuntimeError):
    """The model ran eagerly, so nothing that was measured is true of a compiled one."""


class Compile(Native):
    precisions = ("fp32", "tf32", "bf16", "fp16")
    takes_plan = False
    runs_alone = True  # preparing one resets the compiler

    @property
    def is_reference(self) -> bool:
        return False

    def steps(self, device: str) -> list[str]:
        return [*super().steps(device), _COMPILE, "model.requires_grad_(False)"]

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        # Copies of a model share their code, and with it torch's limit on recompiling.
        torch.compiler.reset()
        prepared = super().prepare(model, device)
        return prepared.wrapped_in(partial(_only_if_compiled, graphs_so_far()))


def _only_if_compiled(graphs_before: int, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Makes the call, and raises if torch.compile quietly left the model eager."""
    config = torch._dynamo.config
    # This call is timed, and `config.patch` takes longer than a small model's forward.
    before = config.fail_on_recompile_limit_hit
    config.fail_on_recompile_limit_hit = True
    try:
        outputs = inner(*args, **kwargs)
    except torch._dynamo.exc.FailOnRecompileLimitHit as error:
        raise NotCompiledError(
            f"torch.compile gives up on this model after {config.recompile_limit} compilations, "
            "and would run it eagerly. TORCH_LOGS=recompiles shows what keeps changing."
        ) from error
    finally:
        config.fail_on_recompile_limit_hit = before
    # The audit watches operators through a dispatch mode, and asks for the eager code.
    if graphs_so_far() == graphs_before and not is_in_torch_dispatch_mode():
        raise NotCompiledError(
            "torch.compile compiled nothing, so the model ran eagerly. If its call does not reach "
            "forward, compile the method that it does use, in an hp.Candidate."
        )
    return outputs


def graphs_so_far() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
