"""Loads a model and its tokenizer, in FP32, without running any code that comes with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from halfproof.data.columns import listed
from halfproof.errors import UsageError


@dataclass(frozen=True)
class Checkpoint:
    """The configuration comes first, so that bad data is refused before weights are fetched."""

    name: str
    config: Any

    @classmethod
    def find(cls, name: str) -> Self:
        if find_spec("transformers") is None:
            raise UsageError("Hugging Face models need transformers: pip install 'halfproof[hub]'")
        from transformers import AutoConfig

        if not name or Path(name).is_file() or (name[0] in "./" and not Path(name).is_dir()):
            raise UsageError(f"{name!r} is neither a model's name nor a folder.")
        with loading(name):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise UsageError(f"{name} is quantized, so it has no FP32 baseline.")
        return cls(name, config)

    @property
    def architecture(self) -> str:
        return (self.config.architectures or ["model of no stated architecture"])[0]

    @property
    def labels(self) -> list[str]:
        return [str(label) for _, label in sorted(self.config.id2label.items())]

    def require_one_class(self) -> None:
        problem = self.config.problem_type
        if self.config.num_labels < 2 or problem not in (None, "single_label_classification"):
            raise UsageError(
                f"{self.name} does not pick one class of several. Write an hp.Case for it."
            )

    def tokenizer(self, **extra: Any) -> Any:
        from transformers import AutoTokenizer

        with loading(self.name):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False, **extra)
        # Where the files are missing, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise UsageError(f"{self.name} has no tokenizer. Save it with the model.")
        return tokenizer

    def model(self, head: str) -> Any:
        """`head` ends the name of an Auto class, as `CausalLM` does."""
        import transformers

        with loading(self.name):
            model, report = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
                self.name,
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                attn_implementation=None,  # a configuration may name a kernel to download
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"{self.name} has no weights for {listed(missing)}.")
        return model.eval()


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file format and the hub's client raise their own kinds
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "it needs code of its own, which halfproof never runs. Write an hp.Case."
        elif "weights_only" in reason:
            reason = "its weights are a pickle with more than tensors. Save them as safetensors."
        raise UsageError(f"Cannot load {name}: {reason}") from error
