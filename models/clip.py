"""CLIP's two towers, each loaded alone. `embed` gives unit vectors, whose products are the similarity r."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn

from icfg.models.hub import fingerprint, locate
from icfg.models.images import normalised
from icfg.models.prefix_tree import PrefixTree, TokenSequence, partition_by_prefix
from icfg.models.registry import CLIP_TOKENS
from icfg.models.text_tower import TextTower
from icfg.models.tokenizer import VOCABULARY, ClipTokenized
from icfg.runtime.errors import UserError, require
from icfg.runtime.texts import fit_tokens

CACHED_CAPTIONS = 2048  # They take 0.5 GB. On a CPU, the text tower costs more than a small U-ViT's whole step.
GPU_EMBEDDING_BATCH_SIZE = 512  # Captions of similar length in one batch.
Tower = TypeVar("Tower", bound=nn.Module)


def _load_tower(name: str, build: Callable[[dict[str, Any]], Tower], prefix: str) -> tuple[Tower, dict[str, Any], str]:
    """Load one tower of an open_clip model. Returns it, its preprocessing settings and its fingerprint.

    `build` makes the tower from the model's settings. `prefix` begins the names of its weights in the file.
    """
    config_file, weights = locate(name, "open_clip_config.json"), locate(name, "open_clip_model.safetensors")
    identity = fingerprint(weights)
    try:
        config = json.loads(config_file.read_bytes())
        with init_empty_weights(include_buffers=False):
            tower = build(config["model_cfg"])
        with safe_open(weights, "pt") as file:
            tower.load_state_dict(
                {key: file.get_tensor(prefix + key).float() for key in tower.state_dict()}, assign=True
            )
    except Exception as error:
        raise UserError(f"{name} is not an open_clip model laid out as OpenAI's CLIP") from error
    # The same weights with plain GELU are another encoder: their states are a third off.
    if not config["model_cfg"].get("quick_gelu"):
        identity += "-gelu"
    return tower, config.get("preprocess_cfg", {}), identity


class ClipText(ClipTokenized):
    """CLIP's text tower. It gives the states that condition the backbone, and the embeddings behind r."""

    def __init__(self, name: str) -> None:
        super().__init__()

        def build(settings: dict[str, Any]) -> TextTower:
            return TextTower(settings["embed_dim"], settings.get("quick_gelu", False), **settings["text_cfg"])

        self.tower, _, self.fingerprint = _load_tower(name, build, prefix="")
        vocabulary, self.width = self.tower.token_embedding.weight.shape
        require(vocabulary == VOCABULARY, f"{name} does not use CLIP's tokenizer")
        self._cached_states = lru_cache(CACHED_CAPTIONS)(self._states_of)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the states after the final layer norm, (batch, tokens, width)."""
        if tokens.device.type != "cpu" or torch.compiler.is_compiling():
            return self.tower(tokens)
        return torch.cat([self._cached_states(tuple(row)) for row in tokens.tolist()])

    def _states_of(self, tokens: tuple[int, ...]) -> Tensor:
        """Encode one caption alone and in float32, so that its states depend neither on the batch nor on the cache."""
        with torch.autocast("cpu", enabled=False):
            return self.tower(torch.tensor([tokens]))

    def encode_captions(self, captions: Sequence[str], length: int, device: torch.device) -> Iterator[Tensor]:
        if device.type != "cpu":
            return super().encode_captions(captions, length, device)
        return iter([self.embed_with_states(captions, length)[1]])

    def embed_with_states(self, captions: Sequence[str], length: int) -> tuple[Tensor, Tensor]:
        """Return the unit vectors, and the states at `length` tokens, (batch, length, width), on a CPU.

        Each distinct prefix is computed once for both results. The embeddings are computed first, so their bits do not
        depend on `length`. With `length` 0, they are all that is computed.
        """
        sequences = [tuple(fit_tokens(ids, min(len(ids), CLIP_TOKENS))) for ids in map(self.tokenize, captions)]
        end_states: dict[TokenSequence, Tensor] = {}
        states: dict[TokenSequence, Tensor] = {}
        for part in partition_by_prefix(sequences):
            tree = PrefixTree(self.tower)
            for sequence, sequence_states in zip(part, tree.encode_sequences(part), strict=True):
                end_states[sequence] = sequence_states[sequence.index(self.end_token)].clone()
            fitted = [tuple(fit_tokens(list(sequence), length)) if length else () for sequence in part]
            states.update(zip(part, tree.encode_sequences(fitted), strict=True))
        embeddings = torch.stack([end_states[sequence] for sequence in sequences]) @ self.tower.text_projection
        return F.normalize(embeddings.float(), dim=-1), torch.stack([states[sequence] for sequence in sequences])

    def embed(self, captions: Sequence[str]) -> Tensor:
        """Return unit vectors. The tower is causal, so captions are batched by length and their padding is cut."""
        device = self.tower.text_projection.device
        if device.type == "cpu":
            return self.embed_with_states(captions, length=0)[0]
        tokens = self.token_batch(captions, CLIP_TOKENS)
        lengths = tokens.argmax(dim=1) + 1
        order, embeddings = lengths.argsort(stable=True), []
        for rows in order.split(GPU_EMBEDDING_BATCH_SIZE):
            group = tokens[rows, : int(lengths[rows].max())].to(device)
            embeddings.append(self.tower.pool(self.tower(group), group))
        return F.normalize(torch.cat(embeddings)[order.argsort()].float(), dim=-1)


class ClipImage(nn.Module):
    """CLIP's image tower, with its own preprocessing."""

    def __init__(self, name: str) -> None:
        super().__init__()
        import open_clip  # It is slow to import, and sampling does without it.

        self.tower, preprocess, self.fingerprint = _load_tower(
            name, lambda settings: open_clip.CustomTextCLIP(**settings).visual, prefix="visual."
        )
        self.size = int(torch.tensor(self.tower.image_size).min())
        self.mean = preprocess.get("mean", open_clip.OPENAI_DATASET_MEAN)
        self.std = preprocess.get("std", open_clip.OPENAI_DATASET_STD)

    def embed(self, images: Tensor) -> Tensor:
        return F.normalize(self.tower(normalised(images, self.size, self.mean, self.std)).float(), dim=-1)
