"""CLIP's tokenizer, padded as U-ViT and Stable Diffusion expect: with the end token, not open_clip's 0."""

import re
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

from icfg.models.text_encoder import TextEncoder

VOCABULARY = 49408
_WORD = re.compile(r"(?<=\w)'(?:s|t|re|ve|m|ll|d)\b|[^\W_]+|\S")


def _open_clips_tokenizer() -> Any:
    """Load open_clip's tokenizer module alone. Importing the package around it takes longer than importing torch."""
    package = find_spec("open_clip")
    spec = package and PathFinder.find_spec("tokenizer", package.submodule_search_locations)
    if not (spec and spec.loader):
        raise ModuleNotFoundError("No module named 'open_clip.tokenizer'")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module._tokenizer  # The import has built this one, and a second would take as long again.


clip_tokenizer = _open_clips_tokenizer()


def _escaped(text: str) -> str:
    return text.lower().replace("_of_text>", "_of_text >")  # Typed start and end tokens stay text.


def tokenize(text: str) -> list[int]:
    """Return all the token ids of `text`, with the start and end tokens."""
    return clip_tokenizer.encode(_escaped(text), add_special_tokens=True)


class ClipTokenized(TextEncoder):
    """The base of the text encoders that use CLIP's tokenizer, whose ids the shards hold."""

    pad_token = VOCABULARY - 1
    end_token = VOCABULARY - 1

    def tokenize(self, text: str) -> list[int]:
        return tokenize(text)


def split_words(text: str) -> list[str]:
    """Split `text` into lower-case words as CLIP sees them. An ending such as 's, or a comma, is a word too."""
    return _WORD.findall(clip_tokenizer.clean_fn(_escaped(text)))


def word_tokens(text: str) -> list[list[int]]:
    """Return the positions in `tokenize(text)` of the tokens of each word of `split_words(text)`."""
    text = clip_tokenizer.clean_fn(_escaped(text))
    # CLIP's pieces are not always words: it cuts a quoted 'stop' into 's, top and '. So go by characters.
    places, start = [range(0)] * len(text), 1
    for piece in clip_tokenizer.pat.finditer(text):
        symbols = "".join(clip_tokenizer.byte_encoder[byte] for byte in piece[0].encode())
        end = start + len(clip_tokenizer.bpe(symbols).split(" "))
        places[piece.start() : piece.end()] = [range(start, end)] * len(piece[0])
        start = end
    return [sorted(set().union(*places[word.start() : word.end()])) for word in _WORD.finditer(text)]
