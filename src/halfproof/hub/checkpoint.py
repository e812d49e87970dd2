"""A model on the hub or in a folder: what it is, and loading it in FP32 with transformers."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from halfproof.data.columns import quote_names
from halfproof.errors import UsageError
from halfproof.hub.adapter import Adapter
from halfproof.hub.loaders import SAFE_KEYWORDS, Subconfig, loading, transformers_loader
from halfproof.hub.tokenizing import text_config

EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"

_CONFIG, _MODULES, _ADAPTER_CONFIG = "config.json", "modules.json", "adapter_config.json"
# An older CrossEncoder has no modules.json, and only one of these keys in its configuration.
_CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")


@dataclass(frozen=True)
class Checkpoint:
    """A saved model, whose configuration is read without its weights.

    So bad data can be refused before the weights are downloaded.

    name: the name that the user gave, for messages.
    location: a name on the hub, or an absolute path, so that every load finds the same folder.
    revision: the commit of a model on the hub, so that every load finds the same files.
    trusts_architecture: whether to go by the architecture that its configuration states. If not,
        it may have any head that transformers has for its type of model.
    """

    name: str
    location: str
    revision: str | None = None
    trusts_architecture: bool = True
    # Loaded models by the code that loads them, so that a checkpoint's jobs share one.
    _models: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """Finds a folder or a model on the hub, and pins the latter to its current commit."""
        require_library("transformers")
        if name and Path(name).is_dir():
            if revision is not None:
                raise UsageError(f"--revision is for models on the hub, and {name} is a folder.")
            return cls(name, str(Path(name).absolute()))
        if not name or Path(name).is_file() or name[0] in "./":
            raise UsageError(f"{name!r} is neither a model's name nor a folder.")
        checkpoint = cls(name, name, revision)
        for file in _CONFIG, _MODULES, _ADAPTER_CONFIG:
            cached = checkpoint._file(file)
            if cached is not None:
                return replace(checkpoint, revision=cached.parent.name)  # snapshots/COMMIT/file
        # Reading its configuration will say what is wrong.
        return replace(checkpoint, name=f"{name} at {revision}") if revision else checkpoint

    @cached_property
    def adapter(self) -> Adapter | None:
        if self._file(_ADAPTER_CONFIG) is None:
            return None
        return Adapter.read(self.location, self.revision)

    @cached_property
    def base(self) -> "Checkpoint":
        """Where transformers finds the configuration and weights: an adapter's base, or here."""
        if self.adapter is None or Path(self.location, _CONFIG).is_file():
            return self
        try:
            return Checkpoint.find(self.adapter.base)
        except UsageError as error:
            raise UsageError(f"{self.name} is an adapter whose base is missing. {error}") from error

    @cached_property
    def config(self) -> Any:
        config = self.base._pretrained("AutoConfig")
        require_unquantized(self.name, config)
        if self.adapter and self.adapter.num_labels not in (None, config.num_labels):
            config.num_labels = self.adapter.num_labels
        return config

    @cached_property
    def wrapper(self) -> str | None:
        """The sentence-transformers or SetFit class that it was saved from, if any."""
        if self._file(_MODULES) is None:
            return CROSS_ENCODER if self._is_older_cross_encoder() else None
        if self._file("config_setfit.json"):  # a classifier, whose head is a pickle
            return "SetFitModel"
        with loading(self.name):
            saved = self._file("config_sentence_transformers.json")
            settings = json.loads(saved.read_bytes()) if saved else {}
            return str(settings.get("model_type", EMBEDDER))

    @property
    def architecture(self) -> str:
        return (self.config.architectures or ["model of no stated architecture"])[0]

    @property
    def states_head(self) -> bool:
        """Whether it says which job it was saved for. timm's checkpoints, for one, do not."""
        if self.wrapper or (self.adapter and self.adapter.head):
            return True
        return self.trusts_architecture and bool(self.config.architectures)

    def has_head(self, head: str, also: tuple[str, ...] = ()) -> bool:
        """Whether it is a model for `AutoModelFor{head}`, or may be one if it states no head.

        also: other endings of an architecture's name that mean this head.
        """
        if self.wrapper is not None:
            return False
        mapping = _auto_class(head)._model_mapping
        if type(self.config) not in mapping:
            return False
        if self.adapter and self.adapter.head:
            return self.adapter.head == head
        if not self.states_head:
            return True
        classes = mapping[type(self.config)]
        names = [each.__name__ for each in (classes if isinstance(classes, tuple) else [classes])]
        # Many checkpoints name a related family's class, or an older spelling, with the same head.
        return self.architecture in names or self.architecture.endswith((f"For{head}", *also))

    @property
    def text_scores(self) -> int:
        """How many scores it gives to a text or a pair. It is 0 for any other kind of model."""
        if self.wrapper == CROSS_ENCODER:
            # One with another head, such as a language model's "yes", is checked once loaded.
            has_classifier = self.architecture.endswith("ForSequenceClassification")
            return self.config.num_labels if has_classifier else 1
        return self.config.num_labels if self.has_head("SequenceClassification") else 0

    @property
    def labels(self) -> list[str]:
        return [str(label) for _, label in sorted(self.config.id2label.items())]

    def require_one_class(self) -> None:
        """Raises for a regression or multi-label model."""
        problem = self.config.problem_type
        if self.config.num_labels < 2 or problem not in (None, "single_label_classification"):
            raise UsageError(
                f"{self.name} does not pick one class of several. Write an hp.Case for it."
            )

    def tokenizer(self, **extra: Any) -> Any:
        source = self._source_of("tokenizer_config.json")
        tokenizer = source._pretrained("AutoTokenizer", **extra)
        require_vocabulary(self.name, tokenizer)
        return tokenizer

    def processor(self, kind: str) -> Any:
        """`kind` ends the name of an Auto class, as `ImageProcessor` does."""
        source = self._source_of("preprocessor_config.json", "processor_config.json")
        return source._pretrained(f"Auto{kind}")

    def model(self, head: str, may_lack: tuple[str, ...] = (), **settings: Any) -> Any:
        """Loads the model in FP32. Do not change it, or it will not match the code in its row.

        head: the end of an Auto class's name, such as "CausalLM".
        may_lack: the ends of the names of weights that inference never reads.
        settings: overrides for the configuration.
        """
        keywords = self._model_keywords() | settings
        loader = transformers_loader(f"AutoModelFor{head}", self.location, keywords)
        source = loader.source("torch.float32")
        if source not in self._models:
            missing = self._missing_weights(head, keywords)
            if self.base is not self:  # transformers reports only on the adapter's own weights
                missing |= self.base._missing_weights(head, self.base.hub_keywords)
            with loading(self.name):
                model = loader.load(torch.float32)
            # A head that an adapter brings in place of a missing one has other names.
            lacks = sorted(
                key for key in model.state_dict() if key in missing and not key.endswith(may_lack)
            )
            if lacks:
                raise UsageError(f"{self.name} has no weights for {quote_names(lacks)}.")
            self._models[source] = model
        return self._models[source]

    def scorer(self, head: str, pad_id: int) -> Any:
        """Loads the model for forward passes over batches that are padded with `pad_id`."""
        # A decoder classifies at the last token before the padding, so it must know that id.
        own_pad_id = getattr(text_config(self.config), "pad_token_id", None)
        if head == "SequenceClassification" and own_pad_id != pad_id:
            return self.model(head, pad_token_id=pad_id)
        return self.model(head)

    @property
    def hub_keywords(self) -> dict[str, Any]:
        return {} if self.revision is None else {"revision": self.revision}

    def _is_older_cross_encoder(self) -> bool:
        """Whether it is a CrossEncoder from before those had a modules.json.

        A model that was tuned from one inherits its keys, so it must also give a single score.
        """
        return (
            self.adapter is None
            and any(hasattr(self.config, key) for key in _CROSS_ENCODER_KEYS)
            and self.architecture.endswith("ForSequenceClassification")
            and self.config.num_labels == 1
        )

    def _model_keywords(self) -> dict[str, Any]:
        if self.adapter is None:
            return self.hub_keywords
        keywords: dict[str, Any] = {}
        if self.revision is not None:  # a plain `revision` would be looked for in the base too
            keywords["adapter_kwargs"] = self.hub_keywords
        if self.adapter.num_labels is not None:
            keywords["num_labels"] = self.adapter.num_labels
        return keywords

    def _missing_weights(self, head: str, keywords: dict[str, Any]) -> set[str]:
        """The weights that transformers would fill with random numbers, with only a warning."""
        keywords = {
            name: value.build() if isinstance(value, Subconfig) else value
            for name, value in keywords.items()
        }
        with loading(self.name):
            _, report = _auto_class(head).from_pretrained(
                self.location, output_loading_info=True, **keywords, **SAFE_KEYWORDS
            )
        return set(report["missing_keys"])

    def _source_of(self, *files: str) -> "Checkpoint":
        """An adapter uses its base's tokenizer or processor, unless it was saved with its own."""
        return self if self.base is self or any(map(self._file, files)) else self.base

    def _pretrained(self, auto_class: str, **extra: Any) -> Any:
        import transformers

        with loading(self.name):
            return getattr(transformers, auto_class).from_pretrained(
                self.location, trust_remote_code=False, **self.hub_keywords, **extra
            )

    def _file(self, name: str) -> Path | None:
        """The local path of one of its files, downloaded if need be, or None if it has none."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        if Path(self.location).is_absolute():
            path = Path(self.location, name)
            return path if path.is_file() else None
        with loading(self.name), suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.location, name, revision=self.revision))
        return None


def _auto_class(head: str) -> Any:
    import transformers

    return getattr(transformers, f"AutoModelFor{head}")


def require_library(name: str) -> None:
    if find_spec(name) is None:
        raise UsageError(f"Hugging Face models need {name}: pip install 'halfproof[hub]'")


def require_unquantized(name: str, config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{name} is quantized, so it has no FP32 baseline.")


def require_vocabulary(name: str, tokenizer: Any) -> None:
    """Where a tokenizer's files are missing, transformers makes up an empty one."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{name} has no tokenizer. Save it with the model.")
