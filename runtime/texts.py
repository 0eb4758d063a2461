"""Captions and prompts as people type and save them."""

import re
import unicodedata

from icfg.runtime.errors import UserError, require

MAX_CHARACTERS = 10_000  # CLIP reads 75 tokens, some 400 characters


def decode(data: bytes, name: object) -> str:
    """The text of a UTF-8 file, with or without a byte-order mark. `name` stands in the error message."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    require("\0" not in text, f"{name} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    return text


def tidy(text: str, name: object) -> str:
    """One caption or prompt with its whitespace folded and its accents composed."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{name} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    # Joined files keep their byte-order marks.
    text = unicodedata.normalize("NFC", " ".join(text.replace("\ufeff", "").split()))
    if not text.isprintable() and re.search("[\0-\x1f\ud800-\udfff]", text):  # The first test is far quicker.
        raise UserError(f"{name} holds control characters, or bytes that are not UTF-8")
    return text


def fit_tokens(tokens: list[int], length: int, keep_last: bool = True, padding: int | None = None) -> list[int]:
    """Cut or pad token ids to `length`. The defaults are CLIP's: its end token is kept, and is also the padding."""
    kept = [*tokens[:-1][: length - 1], tokens[-1]] if keep_last else tokens[:length]
    return kept + [tokens[-1] if padding is None else padding] * (length - len(kept))
