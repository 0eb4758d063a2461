"""A U-ViT whose first and last block do not see the text (arXiv 2403.16530).

python train.py --plugins examples/middle_text.py --model.backbone middle_text --run_dir runs/middle_text
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from icfg.models import BACKBONES, InputShapes, UViT, UViTConfig


@BACKBONES.register("middle_text")
@dataclass(frozen=True)
class MiddleTextConfig(UViTConfig):
    """A U-ViT with text in its middle blocks only."""

    def build(self, shapes: InputShapes) -> UViT:
        return MiddleText(self, shapes)


class MiddleText(UViT):
    """The text tokens join after the first block, and leave before the last."""

    def run_blocks(self, tokens: Tensor, run: Callable[..., Tensor]) -> Tensor:
        length = self.shapes.text_tokens
        time, text, patches = tokens.split([1, length, self.patches], dim=1)
        outer = run(self.in_blocks[0], torch.cat([time, patches], dim=1))
        tokens, skips = torch.cat([text, outer], dim=1), []
        for block in self.in_blocks[1:]:
            tokens = run(block, tokens)
            skips.append(tokens)
        tokens = run(self.mid_block, tokens)
        for block in self.out_blocks[:-1]:
            skip = skips.pop()
            tokens = run(block, tokens, skip, 0 if skips else length)  # The last of these computes no text tokens.
        return run(self.out_blocks[-1], tokens[:, -outer.shape[1] :], outer, 1)
