import pytest

from halfproof.data.chunks import as_chunk_tags, chunks
from halfproof.errors import UsageError


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER B-PER O B-LOC B-ORG",
        "I-PER I-PER B-PER O I-LOC I-ORG",
        "B-PER E-PER S-PER O S-LOC S-ORG",
        "B-PER L-PER U-PER O U-LOC U-ORG",
    ],
)
def test_every_scheme_gives_the_same_chunks(tags):
    assert chunks(tags.split()) == {(0, 2): "PER", (2, 3): "PER", (4, 5): "LOC", (5, 6): "ORG"}


def test_a_type_may_hold_a_hyphen_and_a_change_of_type_splits():
    assert chunks(["B-creative-work", "I-creative-work", "I-group"]) == {
        (0, 2): "creative-work",
        (2, 3): "group",
    }


def test_tags_without_positions_are_one_chunk_a_token():
    noun, other = as_chunk_tags(["NOUN", "O"])
    assert chunks([noun, noun, other]) == {(0, 1): "NOUN", (1, 2): "NOUN"}


@pytest.mark.parametrize("odd", ["B_PER", "b-per", "PER-B"])
def test_positions_in_another_spelling_are_refused_not_scored_by_token(odd):
    with pytest.raises(UsageError, match="is not a chunk tag"):
        as_chunk_tags(["O", odd])
