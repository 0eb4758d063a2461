"""U-ViT (Bao et al., 2023) for text-to-image diffusion. Parameters keep the official names.

Shapes: b batch, c latent channels, h w patches down and across, p q pixels of a patch, n tokens, d width.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icfg.models.backbone import Backbone
from icfg.models.official import official_heads, read_official
from icfg.models.registry import InputShapes
from icfg.models.uvit_config import UViTConfig
from icfg.runtime.errors import require


def time_embedding(t: Tensor, width: int) -> Tensor:
    half = width // 2
    angles = t.float()[:, None] * torch.exp(torch.arange(half, device=t.device) * (-math.log(10_000) / half))
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cpu and q.dtype == torch.bfloat16 and q.requires_grad:
        # The backward pass of torch's fused kernel would take half of such a step.
        return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(dim=-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


class PatchEmbed(nn.Module):
    """timm's layer of this name. It is written out, as `Mlp` is, because importing timm takes two seconds."""

    def __init__(self, patch_size: int, channels: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, width, patch_size, stride=patch_size)

    def forward(self, x: Tensor) -> Tensor:
        return rearrange(self.proj(x), "b d h w -> b (h w) d")


class Mlp(nn.Module):
    """Two linear layers around a GELU."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class HeadNorm(nn.RMSNorm):
    """RMS normalisation of a head's queries or keys. It computes in float32, and returns the type of its input."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class Attention(nn.Module):
    """Self-attention over all tokens, with queries only for the tokens from `first` on."""

    def __init__(self, config: UViTConfig) -> None:
        super().__init__()
        self.heads = config.heads
        head_width = config.width // config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.q_norm = HeadNorm(head_width, eps=1e-6) if config.qk_norm else nn.Identity()
        self.k_norm = HeadNorm(head_width, eps=1e-6) if config.qk_norm else nn.Identity()
        self.proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, first: int) -> Tensor:
        # Split where the three lie side by side, so that their gradients are joined in one copy.
        qkv = rearrange(self.qkv(x), "b n (three heads e) -> b n three heads e", three=3, heads=self.heads)
        q, k, v = qkv.unbind(dim=2)
        q, k = self.q_norm(q[:, first:]), self.k_norm(k)
        attended = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.proj(rearrange(attended, "b heads n e -> b n (heads e)"))


class Block(nn.Module):
    """A transformer block. With `long_skip`, it first merges its input with that of an earlier block."""

    def __init__(self, config: UViTConfig, long_skip: bool = False) -> None:
        super().__init__()
        width = config.width
        if long_skip:
            self.skip_linear = nn.Linear(2 * width, width)
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(config)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, int(width * config.mlp_ratio))
        self.dropout = nn.Dropout(config.dropout) if config.dropout else nn.Identity()

    def forward(self, x: Tensor, skip: Tensor | None = None, first: int = 0) -> Tensor:
        """Return the tokens from `first` on. The earlier ones are only attended to."""
        if skip is not None:
            own, other = self.skip_linear.weight.chunk(2, dim=1)  # linear(cat(x, skip)), without the copy.
            x = F.linear(x, own, self.skip_linear.bias).to(x.dtype) + F.linear(skip, other)
        x = x[:, first:] + self.dropout(self.attn(self.norm1(x), first))
        return x + self.dropout(self.mlp(self.norm2(x)))


class UViT(Backbone):
    """A transformer over one time token, the text tokens and the patches, with long skips between its two halves."""

    def __init__(self, config: UViTConfig, shapes: InputShapes) -> None:
        super().__init__(shapes)
        width, patch = config.width, config.patch_size
        require(shapes.size % patch == 0, f"model.patch_size {patch} does not divide the latents' side, {shapes.size}")
        self.config, self.hidden_width = config, width
        self.patches = (shapes.size // patch) ** 2

        self.patch_embed = PatchEmbed(patch, shapes.channels, width)
        self.context_embed = nn.Linear(shapes.text_width, width)
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + shapes.text_tokens + self.patches, width))
        self.in_blocks = nn.ModuleList(Block(config) for _ in range(config.depth // 2))
        self.mid_block = Block(config)
        self.out_blocks = nn.ModuleList(Block(config, long_skip=True) for _ in range(config.depth // 2))
        self.norm = nn.LayerNorm(width)
        self.decoder_pred = nn.Linear(width, patch * patch * shapes.channels)
        self.final_layer = nn.Conv2d(shapes.channels, shapes.channels, 3, padding=1)
        if not self.pos_embed.is_meta:
            self._initialise()

    def _initialise(self) -> None:
        official = self.config.init == "official"
        nn.init.normal_(self.pos_embed, std=0.02 if official else 0.5)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02 if official else 0.6 / self.config.width**0.5)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        if not official:
            # Start as the identity: a random 3×3 filter suppresses some frequencies, which slows early training.
            nn.init.dirac_(self.final_layer.weight)

    def forward(self, x: Tensor, t: Tensor, text_states: Tensor, hidden_states: list[Tensor] | None = None) -> Tensor:
        patches = self.patch_embed(x)
        time = time_embedding(t, self.config.width)[:, None]
        tokens = torch.cat([time, self.context_embed(text_states), patches], dim=1) + self.pos_embed
        if self.training:  # A half-precision stream is quicker, but in sampling guidance would amplify its rounding.
            tokens = tokens.to(patches.dtype)

        def run(block: nn.Module, *inputs: Tensor | int) -> Tensor:
            output = self.run_block(block, *inputs)
            if hidden_states is not None:
                hidden_states.append(output[:, -self.patches :])
            return output

        tokens = self.run_blocks(tokens, run)

        # The output layers run in float32, because guidance amplifies their rounding.
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            pixels = self.decoder_pred(self.norm(tokens.to(self.pos_embed.dtype)))
            p = self.config.patch_size
            image = rearrange(pixels, "b (h w) (p q c) -> b c (h p) (w q)", h=x.shape[2] // p, p=p, q=p)
            return self.final_layer(image)

    def run_blocks(self, tokens: Tensor, run: Callable[..., Tensor]) -> Tensor:
        """Pass all tokens through the blocks, each by `run(block, *inputs)`. Returns the patches' tokens."""
        skips: list[Tensor] = []
        for block in self.in_blocks:
            tokens = run(block, tokens)
            skips.append(tokens)
        tokens = run(self.mid_block, tokens)
        for block in self.out_blocks:
            skip = skips.pop()
            first = 0 if skips else 1 + self.shapes.text_tokens  # Only the patches are read from the last block.
            tokens = run(block, tokens, skip, first)
        return tokens

    def muon_matrices(self) -> dict[str, int]:
        return {
            name: 3 if name.endswith("qkv.weight") else 1
            for name, weight in self.named_parameters()
            if name.startswith(("in_blocks.", "mid_block.", "out_blocks.")) and weight.ndim == 2
        }

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], config: UViTConfig, shapes: InputShapes) -> "UViT":
        """Make a network around `weights`, without the time that drawing initial weights takes."""
        with torch.device("meta"):
            network = cls(config, shapes)
        expected = {(name, value.shape) for name, value in network.state_dict().items()}
        given = {(name, value.shape) for name, value in weights.items()}
        differing = sorted({name for name, _ in expected ^ given})
        require(
            not differing,
            f"these weights are not those of a text-to-image U-ViT; they differ in {', '.join(differing[:4])}",
        )
        network.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
        return network.eval()

    @classmethod
    def from_official(cls, path: str | Path, heads: int | None = None) -> "UViT":
        """Load a text-to-image checkpoint of baofff/U-ViT, such as mscoco_uvit_small.pth.

        A file does not record its number of `heads`. By default each has 64 channels, as in every official model.
        """
        weights, sizes, shapes = read_official(Path(path))
        heads = official_heads(sizes["width"]) if heads is None else heads
        return cls.from_weights(weights, UViTConfig(**sizes, heads=heads), shapes)
