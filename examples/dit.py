"""A backbone: DiT (Peebles and Xie, 2023), with cross-attention to the text.

python train.py --plugins examples/dit.py --model.backbone dit --model.dropout 0.1 --run_dir runs/dit
"""

from dataclasses import dataclass

import torch
from einops import rearrange
from timm.layers import Attention, Mlp, PatchEmbed
from torch import Tensor, nn

from icfg.models import BACKBONES, Backbone, BackboneConfig, InputShapes
from icfg.models.uvit import time_embedding


@BACKBONES.register("dit")
@dataclass(frozen=True)
class DiTConfig(BackboneConfig):
    """A diffusion transformer. The defaults are DiT-S/2.

    Args:
        width: Number of channels of a token.
        depth: Number of blocks.
        heads: Number of attention heads.
        patch_size: Side of a patch, in latent pixels.
        dropout: Probability of dropout in the MLPs.
    """

    training_settings = ("dropout",)

    width: int = 384
    depth: int = 12
    heads: int = 6
    patch_size: int = 2
    dropout: float = 0.0

    def build(self, shapes: InputShapes) -> Backbone:
        return DiT(self, shapes)


class Block(nn.Module):
    """Self-attention, cross-attention and an MLP. The time shifts, scales and gates the first and the last."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        width = config.width
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.attention = Attention(width, config.heads, qkv_bias=True)
        self.cross_attention = nn.MultiheadAttention(width, config.heads, batch_first=True)
        self.mlp = Mlp(width, 4 * width, drop=config.dropout)
        self.modulation = nn.Linear(width, 6 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time)[:, None].chunk(6, dim=-1)
        x = x + gate * self.attention(self.norm(x) * (1 + scale) + shift)
        x = x + self.cross_attention(self.norm(x), text, text, need_weights=False)[0]
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)


class DiT(Backbone):
    """A stack of blocks over the patches of the latent."""

    def __init__(self, config: DiTConfig, shapes: InputShapes) -> None:
        super().__init__(shapes)
        width, self.patch_size = config.width, config.patch_size
        self.hidden_width = width
        self.patch_embed = PatchEmbed(shapes.size, config.patch_size, shapes.channels, width)
        self.positions = nn.Parameter(0.5 * torch.randn((shapes.size // config.patch_size) ** 2, width))
        self.time_embed = nn.Sequential(Mlp(width, act_layer=nn.SiLU), nn.SiLU())
        self.text_embed = nn.Linear(shapes.text_width, width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config.patch_size**2 * shapes.channels))

    def forward(self, x: Tensor, t: Tensor, text_states: Tensor, hidden_states: list[Tensor] | None = None) -> Tensor:
        tokens = self.patch_embed(x) + self.positions
        time, text = self.time_embed(time_embedding(t, self.hidden_width)), self.text_embed(text_states)
        for block in self.blocks:
            tokens = self.run_block(block, tokens, time, text)
            if hidden_states is not None:
                hidden_states.append(tokens)
        with torch.autocast(x.device.type, enabled=False):  # Guidance amplifies the rounding of the output.
            patches = self.output(tokens.float())
        p = self.patch_size
        return rearrange(patches, "b (h w) (p q c) -> b c (h p) (w q)", h=x.shape[2] // p, p=p, q=p)

    def muon_matrices(self) -> dict[str, int]:
        return {
            name: 3 if name.endswith(("qkv.weight", "in_proj_weight")) else 1
            for name, weight in self.blocks.named_parameters(prefix="blocks")
            if weight.ndim == 2 and "modulation" not in name
        }
