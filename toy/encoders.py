"""A stand-in for CLIP that needs no weights. It accepts any image and caption, and is exact on the toy data set."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from icfg.models.tokenizer import VOCABULARY, ClipTokenized
from icfg.toy import scenes

FINGERPRINT = "scene-words"


class SceneWords(ClipTokenized):
    """The text tower. The state of a token is a fixed random vector."""

    fingerprint = FINGERPRINT
    width = 32
    table: Tensor

    def __init__(self) -> None:
        super().__init__()
        table = np.random.RandomState(0).standard_normal((VOCABULARY, self.width))  # NumPy keeps this stream for ever
        self.register_buffer("table", torch.tensor(table, dtype=torch.float32))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table[tokens]

    def embed(self, captions: Sequence[str]) -> Tensor:
        vectors = [scenes.Scene.parse(caption).embedding() for caption in captions]
        return torch.tensor(np.stack(vectors), device=self.table.device)


class SceneReader(nn.Module):
    """The image tower. It reads the colour, shape and corner back from the pixels."""

    fingerprint = FINGERPRINT

    def read(self, images: Tensor) -> list[scenes.Scene]:
        return [scenes.read(image) for image in images.permute(0, 2, 3, 1).cpu().numpy()]

    def embed(self, images: Tensor) -> Tensor:
        return torch.tensor(np.stack([scene.embedding() for scene in self.read(images)]), device=images.device)


class FollowsPrompt(nn.Module):
    """Tells for each image whether it shows exactly the scene that its prompt names."""

    fingerprint = None  # It has no weights and no settings, so a protocol need not name it.

    def forward(self, images: Tensor, prompts: Sequence[str]) -> Tensor:
        pairs = zip(SceneReader().read(images), prompts, strict=True)
        return torch.tensor([seen == scenes.Scene.parse(prompt) for seen, prompt in pairs])
