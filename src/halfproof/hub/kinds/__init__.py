"""A file for each kind of model. Of those that recognise a model, `hub_case` gives the first."""

from halfproof.hub.kinds import (
    causal,
    ctc,
    embedder,
    encoder_decoder,
    image_classifier,
    reranker,
    tagger,
    text_classifier,
    whisper,
)

KINDS = [
    tagger.TAGGING,
    text_classifier.CLASSIFICATION,
    reranker.RANKING,
    embedder.RETRIEVAL,
    causal.PERPLEXITY,
    causal.GENERATION,
    encoder_decoder.GENERATION,
    image_classifier.CLASSIFICATION,
    ctc.TRANSCRIPTION,
    whisper.TRANSCRIPTION,
]
