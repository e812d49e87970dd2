"""Writes the Python source that loads a model with its own library.

The text is both run and printed, so a row shows the very lines that made the model it judged.
None of them runs code that comes with a model.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from halfproof.casting.loader import Loader
from halfproof.errors import UsageError
from halfproof.text import literal

# Otherwise a configuration could name an attention kernel to download and run.
SAFE_KEYWORDS = {"trust_remote_code": False, "attn_implementation": None}


@dataclass(frozen=True)
class Subconfig:
    """A keyword's value that is one of transformers' configurations, such as a `ResNetConfig`."""

    name: str
    keywords: Mapping[str, Any]

    def build(self) -> Any:
        import transformers

        return getattr(transformers, self.name)(**self.keywords)


def transformers_loader(auto_class: str, location: str, keywords: Mapping[str, Any]) -> Loader:
    """Loads with `from_pretrained` of an Auto class, such as "AutoModelForCausalLM"."""
    arguments = _arguments(location, {**keywords, **SAFE_KEYWORDS})
    configs = [value.name for value in keywords.values() if isinstance(value, Subconfig)]
    imports = ", ".join([auto_class, *configs])
    return Loader(partial(_transformers_source, imports, auto_class, arguments))


def sentence_transformers_loader(
    model_class: str,
    location: str,
    keywords: Mapping[str, Any],
    *,
    cast: bool = False,
    max_length: int | None = None,
) -> Loader:
    """Loads a "SentenceTransformer" or a "CrossEncoder".

    cast: also casts it. The library's `dtype` does nothing for a model with no transformer.
    """
    arguments = _arguments(location, {**keywords, "device": "cpu"})
    return Loader(partial(_sentence_transformers_source, model_class, arguments, cast, max_length))


def _transformers_source(imports: str, auto_class: str, arguments: str, dtype: str) -> str:
    return (
        f"from transformers import {imports}\n"
        f"model = {auto_class}.from_pretrained({arguments}, dtype={dtype})"
    )


def _sentence_transformers_source(
    model_class: str, arguments: str, cast: bool, max_length: int | None, dtype: str
) -> str:
    # These override the keywords that the model was saved with.
    model_kwargs = f'{{"dtype": {dtype}, "weights_only": True, "attn_implementation": None}}'
    lines = [
        f"from sentence_transformers import {model_class}",
        f"model = {model_class}({arguments}, model_kwargs={model_kwargs})",
    ]
    if cast:
        lines.append(f"model.to({dtype})")
    if max_length is not None:
        lines.append(f"model.max_seq_length = {max_length:d}")
    return "\n".join(lines)


def _arguments(location: str, keywords: Mapping[str, Any]) -> str:
    return ", ".join([literal(location), *_named(keywords)])


def _named(keywords: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_written(value)}" for name, value in keywords.items()]


def _written(value: str | int | list[int] | Mapping[str, Any] | Subconfig | None) -> str:
    if isinstance(value, Subconfig):
        return f"{value.name}({', '.join(_named(value.keywords))})"
    if isinstance(value, str):
        return literal(value)
    if isinstance(value, Mapping):
        items = [f"{literal(key)}: {_written(item)}" for key, item in value.items()]
        return f"{{{', '.join(items)}}}"
    return repr(value)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns whatever a library raises while it loads `name` into a UsageError."""
    try:
        yield
    except Exception as error:  # each file format and the hub's client raise their own kinds
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "it needs code of its own, which halfproof never runs. Write an hp.Case."
        elif "weights_only" in reason:
            reason = "its weights are a pickle with more than tensors. Save them as safetensors."
        raise UsageError(f"Cannot load {name}: {reason}") from error
