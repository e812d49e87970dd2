"""A file for each kind of model. Of those that recognise a model, `hub_case` gives the first."""

from halfproof.hub.kinds import causal, embedder, encoder_decoder, reranker, tagger, text_classifier

KINDS = [
    tagger.TAGGING,
    text_classifier.CLASSIFICATION,
    reranker.RANKING,
    embedder.RETRIEVAL,
    causal.PERPLEXITY,
    causal.GENERATION,
    encoder_decoder.GENERATION,
]
