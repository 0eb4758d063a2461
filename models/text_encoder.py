"""The base class of text encoders, and loading the one that a config names."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from icfg.models.config import EncodersConfig
from icfg.models.registry import BackboneConfig
from icfg.runtime.errors import require
from icfg.runtime.files import digest
from icfg.runtime.fingerprints import network_fingerprint, weights_fingerprint
from icfg.runtime.plugin_code import code_digest
from icfg.runtime.seeding import seeded
from icfg.runtime.texts import fit_tokens

TEXT_CACHE_BATCH_SIZE = 256
_PROBE = "The quick brown fox, 42 cafés!"  # Its token ids tell one tokenizer from another.


class TextEncoder(nn.Module):
    """A tokenizer, and a frozen network from token ids to text states."""

    width: int  # The width of a state.
    pad_token: int
    end_token: int | None = None  # If `tokenize` ends every text with a token, it survives the cut of a long text.
    fingerprint: str  # Tells the encoder from any other. By default it is taken from the weights and the tokenizer.
    states_key: str  # Set on loading. It also covers a plugin's settings and code, and names the text cache.

    def tokenize(self, text: str) -> list[int]:
        """Return all the token ids of `text`, without cutting or padding. Several threads may call this at once."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        """Turn token ids, (batch, tokens), into states, (batch, tokens, width)."""
        raise NotImplementedError

    def encode_captions(self, captions: Sequence[str], length: int, device: torch.device) -> Iterator[Tensor]:
        """Yield the states of `captions` in batches, for the text cache. They equal `forward`'s up to rounding."""
        for tokens in self.token_batch(captions, length).split(TEXT_CACHE_BATCH_SIZE):
            yield self(tokens.to(device))

    def frozen_matrices(self) -> Iterable[nn.Parameter]:
        """Return the weights that may be kept in fp16 on a GPU."""
        return ()

    def token_ids(self, text: str, length: int) -> list[int]:
        """Tokenize `text`, and cut or pad it to `length`."""
        return fit_tokens(self.tokenize(text), length, keep_last=self.end_token is not None, padding=self.pad_token)

    def token_batch(self, texts: Sequence[str], length: int) -> Tensor:
        return torch.tensor([self.token_ids(text, length) for text in texts])


def load_text_encoder(backbone: BackboneConfig, encoders: EncodersConfig) -> TextEncoder:
    """Load the backbone's own text encoder if it has one, or else the one that `encoders.text` names."""
    with seeded(0):  # An encoder with random weights is then the same in every process and every job.
        entry = encoders.entry("text")
        encoder = backbone.load_own_text_encoder()
        if encoder is None:
            encoder = entry.load(encoders)
    require(isinstance(encoder, TextEncoder), f"the text encoder {encoders.text} must inherit from TextEncoder")
    for name in ("width", "pad_token"):
        require(hasattr(encoder, name), f"{type(encoder).__name__} must set {name}")
    require(
        encoder.end_token is None or encoder.tokenize(_PROBE)[-1] == encoder.end_token,
        f"{type(encoder).__name__} has an end_token, so its tokenize must end every text with that",
    )
    if not hasattr(encoder, "fingerprint"):
        encoder.fingerprint = digest([weights_fingerprint(encoder), encoder.tokenize(_PROBE), encoder.pad_token])
    is_built_in = encoders.text == EncodersConfig.text and not code_digest(encoder)
    encoder.states_key = encoder.fingerprint if is_built_in else network_fingerprint(entry, encoder)
    return encoder.eval().requires_grad_(False)
