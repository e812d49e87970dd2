"""A file for each kind of model. Of those that recognise a model, `hub_case` gives the first."""

from halfproof.hub.kinds import (
    causal,
    ctc,
    detector,
    embedder,
    encoder_decoder,
    image_classifier,
    question_answerer,
    reranker,
    tagger,
    text_classifier,
    whisper,
)

KINDS = [
    tagger.TAGGING,
    text_classifier.CLASSIFICATION,
    question_answerer.ANSWERING,
    reranker.RANKING,
    embedder.RETRIEVAL,
    causal.PERPLEXITY,
    causal.GENERATION,
    encoder_decoder.GENERATION,
    image_classifier.CLASSIFICATION,
    detector.DETECTION,
    ctc.TRANSCRIPTION,
    whisper.TRANSCRIPTION,
]
