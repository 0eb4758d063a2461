import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip.tokenizer import _tokenizer

from icfg.diffusion.cone import cone
from icfg.models.nouns import noun_mask
from icfg.models.tokenizer import ClipTokenized, split_words, tokenize, word_tokens


def scaled_text(prompt, words=(), length=77):
    """The masked tokens, decoded by open_clip."""
    tokens = ClipTokenized().token_batch([prompt], length)[noun_mask([prompt], ClipTokenized(), length, words)]
    return _tokenizer.decode(tokens.tolist()).strip()


@pytest.mark.parametrize(
    ("prompt", "nouns"),
    [
        ("A brown bear by a stop sign.", "bear stop sign"),
        ("A MAN SITTING ON TOP OF A SINK", "man top sink"),
        ("a girl rides a pony,a dog's ball (red!) and 12 kites", "girl pony dog ball kites"),
        ("the dog’s owner doesn't see someone", "dog owner"),
        ("a cafe\u0301 with jalapeños &amp; a hippopotamus", "café jalapeños hippopotamus"),
        ("they stop at a stop", "stop"),
    ],
)
def test_the_tokens_of_nouns_are_found(prompt, nouns):
    assert scaled_text(prompt) == nouns


def test_given_words_match_whole_words_and_phrases_wherever_they_stand():
    assert scaled_text("A Cat, a catfish and a cat's toy", ["CAT"]) == "cat cat"
    assert scaled_text("a sign, a stop sign, a t-shirt", ["stop  sign", "T-shirt"]) == "stop sign t - shirt"
    assert scaled_text("a sign with 'stop' on it", ["stop"]) == "'s top"
    assert scaled_text("a café", ["cafe\u0301"]) == "café"


def test_a_cut_word_keeps_its_first_tokens_and_spares_the_end_token():
    assert len(tokenize("a jalapeños")) > 4
    assert noun_mask(["a jalapeños"], ClipTokenized(), 4).tolist() == [[False, False, True, False]]


def test_a_prompt_with_nothing_to_scale_is_taken_whole_and_named(capsys):
    mask = noun_mask(["", "a very big dog", "a dog", "red"], ClipTokenized(), 5)
    assert mask.sum(dim=1).tolist() == [5, 5, 1, 5]
    assert "no noun is read in 'a very big dog' and 1 more" in capsys.readouterr().err
    assert noun_mask(["a dog"], ClipTokenized(), 5, ["cat"]).all()
    assert "none of guidance.words" in capsys.readouterr().err


@given(st.text() | st.lists(st.sampled_from([*" '’s.1é_-猫🙂", "dog", "&amp;", "<end_of_text>", "</w>"])).map("".join))
def test_every_token_belongs_to_a_word_and_spells_it(text):
    tokens, places = tokenize(text), word_tokens(text)
    assert set().union(*places) == set(range(1, len(tokens) - 1))
    for word, own in zip(split_words(text), places, strict=True):
        assert word in _tokenizer.decode([tokens[place] for place in own]).replace(" ", "")


def test_the_cone_takes_a_mask_with_a_scale_for_each_example():
    c, c0, scaled = torch.full((3, 2, 1), 3.0), torch.ones(1, 2, 1), torch.tensor([[True, False]] * 3)
    assert cone(c, c0, torch.tensor([0.0, 0.5, 2.0]), scaled)[..., 0].tolist() == [[1, 1], [2, 3], [5, 3]]


def test_the_tagger_loads_only_when_it_is_needed():
    code = "import sys, icfg.models.nouns as n, icfg.models.tokenizer as t; "
    code += "n.noun_mask(['a dog'], t.ClipTokenized(), 5, ['dog']); print('textblob' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
