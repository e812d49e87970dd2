"""Loads a model and its tokenizer, in FP32, without running any code that comes with them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from halfproof.data.columns import listed
from halfproof.errors import UsageError

SAFE_WEIGHTS = {
    "dtype": torch.float32,
    "weights_only": True,
    "attn_implementation": None,  # a configuration may name a kernel to download
}


@dataclass(frozen=True)
class Checkpoint:
    """The configuration comes first, so that bad data is refused before weights are fetched."""

    name: str
    config: Any
    _models: dict[str, Any] = field(default_factory=dict, repr=False)  # which its jobs share

    @classmethod
    def find(cls, name: str) -> Self:
        require_library("transformers")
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

    @cached_property
    def wrapper(self) -> str | None:
        """The class that it was saved from, if that adds modules to the transformers model."""
        if self._file("modules.json") is None:
            return None
        if self._file("config_setfit.json"):  # a classifier, whose head is a pickle
            return "SetFitModel"
        with loading(self.name):
            saved = self._file("config_sentence_transformers.json")
            settings = json.loads(saved.read_bytes()) if saved else {}
            return str(settings.get("model_type", "SentenceTransformer"))

    @property
    def scores_texts(self) -> bool:
        has_head = self.architecture.endswith("ForSequenceClassification")
        return has_head and self.wrapper in (None, "CrossEncoder")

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

    def processor(self, kind: str) -> Any:
        """`kind` ends the name of an Auto class, as `ImageProcessor` does."""
        import transformers

        with loading(self.name):
            auto = getattr(transformers, f"Auto{kind}")
            return auto.from_pretrained(self.name, trust_remote_code=False)

    def model(self, head: str, may_lack: tuple[str, ...] = ()) -> Any:
        """`head` ends the name of an Auto class, as `CausalLM` does."""
        import transformers

        if head in self._models:
            return self._models[head]
        with loading(self.name):
            model, report = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
                self.name,
                trust_remote_code=False,
                output_loading_info=True,
                **SAFE_WEIGHTS,
            )
        if missing := sorted(key for key in report["missing_keys"] if not key.endswith(may_lack)):
            raise UsageError(f"{self.name} has no weights for {listed(missing)}.")
        return self._models.setdefault(head, model.eval())

    def scorer(self, head: str, pad_id: int) -> Any:
        """The model, for one pass over each batch of texts."""
        model = self.model(head)
        model.config.use_cache = False
        model.config.pad_token_id = pad_id  # a decoder classifies at the last token before it
        return model

    def _file(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        with loading(self.name), suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.name, name))
        return None


def require_library(name: str) -> None:
    if find_spec(name) is None:
        raise UsageError(f"Hugging Face models need {name}: pip install 'halfproof[hub]'")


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
