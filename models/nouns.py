"""Which of a prompt's tokens the `nouns` space scales (Appendix D.1)."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from icfg.models.text_encoder import TextEncoder
from icfg.models.tokenizer import split_words, tokenize, word_tokens
from icfg.runtime.errors import warn

# The tagger gives each word its commonest tag in news text. These words are mostly something else in captions.
_NOUNS = {"bear", "bears", "curb", "leaves", "match", "mirrors", "monitor", "sink", "sinks", "tracks"}
_PRONOUNS = {"someone", "somebody", "something", "anyone", "anything", "everyone", "everything", "nobody", "nothing"}


def find_nouns(words: Sequence[str]) -> list[bool]:
    """Tell for each word of an English caption whether it is a noun. TextBlob's tags are corrected by context."""
    from textblob.en import parser  # It is slow to import.

    tags = [tag for _, tag in parser.find_tags(list(words))]

    def is_noun(word: str, tag: str, before: tuple[str, str], after: tuple[str, str]) -> bool:
        in_phrase = before[1] in ("DT", "IN", "JJ", "PRP$") and before[0] not in ("that", "this")
        if word in _PRONOUNS or not word[0].isalpha() or after[0] == "'t":
            return False
        if word in _NOUNS or (word, after[0]) == ("living", "room"):
            return True
        if tag in ("VB", "VBZ", "MD"):  # "a stop sign"
            return in_phrase and word not in ("is", "has")
        if tag == "JJ":  # "on top of", "an orange."
            return in_phrase and before[1] != "JJ" and after[1] in ("IN", ".", "") and word != "other"
        if tag == "NNS" and before[1] == "NN" and after[0] in ("a", "an", "the", "his", "her"):  # "a girl rides a pony"
            return False
        return tag.startswith("NN")

    tagged = [("", ""), *zip(words, tags, strict=True), ("", "")]
    return [is_noun(*tagged[i], tagged[i - 1], tagged[i + 1]) for i in range(1, len(tagged) - 1)]


def find_phrases(words: list[str], phrases: Sequence[str]) -> list[bool]:
    """Tell for each word whether it is part of one of the phrases."""
    found = [False] * len(words)
    for phrase in map(split_words, phrases):
        for start in range(len(words)):
            if words[start : start + len(phrase)] == phrase:
                found[start : start + len(phrase)] = [True] * len(phrase)
    return found


def _token_positions(prompt: str, encoder: TextEncoder, length: int) -> list[list[int]]:
    """Return the positions of each word's tokens. With another tokenizer than CLIP's, prefixes are tokenized."""
    if encoder.tokenize(prompt) == tokenize(prompt):
        return word_tokens(prompt)

    def tokens_before(character: int) -> int:
        return len(encoder.tokenize(prompt[:character].rstrip())) - (encoder.end_token is not None)

    positions, searched_up_to, last = [], 0, 0
    for word in split_words(prompt):  # These are cleaned, so a curly quote or an HTML entity is not found as typed.
        whole_word = re.compile(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", re.IGNORECASE)
        found = whole_word.search(prompt, searched_up_to) if last < length and word.isalnum() else None
        first = last
        if found:
            first, last = tokens_before(found.start()), tokens_before(found.end())
            searched_up_to = found.end()
        positions.append(list(range(first, last)))
    return positions


def noun_mask(prompts: Sequence[str], encoder: TextEncoder, length: int, phrases: Sequence[str] = ()) -> Tensor:
    """Return a mask, (batch, length), that is true at the tokens of nouns, or of `phrases` if there are any.

    A prompt with no such token would have no direction to be scaled in, so all its tokens are taken, with a warning.
    """
    mask = torch.zeros(len(prompts), length, dtype=torch.bool)
    readable = length if encoder.end_token is None else length - 1
    for row, prompt in zip(mask, prompts, strict=True):
        words = split_words(prompt)
        chosen = find_phrases(words, phrases) if phrases else find_nouns(words)
        for positions, is_chosen in zip(_token_positions(prompt, encoder, length), chosen, strict=True):
            if is_chosen:
                row[[position for position in positions if position < readable]] = True
    lacking = ~mask.any(dim=1)
    named = [prompt for prompt, lacks in zip(prompts, lacking, strict=True) if lacks and prompt]
    if named:
        what = "none of guidance.words" if phrases else "no noun"
        more = f" and {len(named) - 1} more of this batch" if len(named) > 1 else ""
        warn(f"{what} is read in {named[0][:60]!r}{more}, so all tokens are scaled there")
    return mask | lacking[:, None]
