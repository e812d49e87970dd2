"""Causal language models."""

from halfproof.data.read import read_texts
from halfproof.data.source import open_sources
from halfproof.errors import UsageError
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.encoder import Encoder
from halfproof.hub.kind import Kind, Request
from halfproof.hub.windowed import windowed_case
from halfproof.tasks.case import Case
from halfproof.tasks.language_model import LanguageModel


def _is_causal(checkpoint: Checkpoint) -> bool:
    family = checkpoint.config.model_type
    return (
        checkpoint.architecture.endswith(("ForCausalLM", "LMHeadModel"))
        # These end in LMHeadModel too, but see the token that they are to predict.
        and family not in ("xlm", "xlnet", "flaubert")
        # The BERT family has a language model's head that is causal only on request.
        and ("bert" not in family or getattr(checkpoint.config, "is_decoder", False))
    )


def _perplexity(checkpoint: Checkpoint, request: Request) -> Case:
    sources = open_sources(request.paths, request.read_options)
    encoder = Encoder(checkpoint.tokenizer(), checkpoint.config, request.max_length, causal=True)
    blocks = list(encoder.blocks([text for source in sources for text in read_texts(source)]))
    if not blocks:
        raise UsageError("No text has a second token to predict.")
    task = LanguageModel(shift=True)
    return windowed_case(checkpoint, request, "CausalLM", encoder, blocks, task)


PERPLEXITY = Kind(
    task="perplexity",
    models="causal language models",
    recognises=_is_causal,
    build=_perplexity,
    options=("max_length",),
)
