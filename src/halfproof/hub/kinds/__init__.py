"""A file for each kind of model. Of those that recognise a model, `hub_case` gives the first."""

from halfproof.hub.kinds import causal, tagger, text_classifier

KINDS = [
    tagger.TAGGING,
    text_classifier.CLASSIFICATION,
    causal.PERPLEXITY,
]
