"""Implements CLIP's text transformer, with open_clip's parameter names.

It is written out here because importing open_clip takes longer than sampling a small image. The tests check that it
equals open_clip's. In shapes, b is the batch, n is the tokens, and e is the channels of one head.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

AttentionFunction = Callable[[Tensor, int], Tensor]  # Maps (qkv, heads) to the attention output of each token.


def apply_causal_attention(qkv: Tensor, heads: int) -> Tensor:
    """Map queries, keys and values, (batch, tokens, 3 × width), to the attention output, (batch, tokens, width)."""
    q, k, v = rearrange(qkv, "b n (three heads e) -> three b heads n e", three=3, heads=heads)
    return rearrange(F.scaled_dot_product_attention(q, k, v, is_causal=True), "b heads n e -> b n (heads e)")


class QuickGelu(nn.Module):
    """The approximation of GELU that OpenAI's weights were trained with."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (1.702 * x).sigmoid_()


class CausalAttention(nn.Module):
    """Self-attention in which each token attends to itself and to the tokens before it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, attention_function: AttentionFunction) -> Tensor:
        return self.out_proj(attention_function(F.linear(x, self.in_proj_weight, self.in_proj_bias), self.heads))


class TextBlock(nn.Module):
    """A transformer block that applies attention and then an MLP, each after a layer norm."""

    def __init__(self, width: int, heads: int, hidden: int, quick_gelu: bool) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = CausalAttention(width, heads)
        self.ln_2 = nn.LayerNorm(width)
        activation = QuickGelu() if quick_gelu else nn.GELU()
        self.mlp = nn.Sequential(
            OrderedDict(c_fc=nn.Linear(width, hidden), gelu=activation, c_proj=nn.Linear(hidden, width))
        )

    def forward(self, x: Tensor, attention_function: AttentionFunction) -> Tensor:
        x = x + self.attn(self.ln_1(x), attention_function)
        return x + self.mlp(self.ln_2(x))


class TextTower(nn.Module):
    """CLIP's text encoder.

    The arguments and their defaults are those of an open_clip config. The caller must load the weights afterwards.
    """

    def __init__(
        self,
        embed_dim: int,
        quick_gelu: bool,
        context_length: int = 77,
        vocab_size: int = 49408,
        width: int = 512,
        heads: int = 8,
        layers: int = 12,
        mlp_ratio: float = 4.0,
    ) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding.from_pretrained(torch.empty(vocab_size, width))
        self.positional_embedding = nn.Parameter(torch.empty(context_length, width))
        blocks = (TextBlock(width, heads, int(width * mlp_ratio), quick_gelu) for _ in range(layers))
        self.transformer = nn.ModuleDict({"resblocks": nn.ModuleList(blocks)})
        self.ln_final = nn.LayerNorm(width)
        self.text_projection = nn.Parameter(torch.empty(width, embed_dim))

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the hidden states after the final layer norm, with shape (batch, tokens, width)."""
        return self.compute_states(tokens, slice(tokens.shape[1]), apply_causal_attention)

    def compute_states(
        self, tokens: Tensor, positions: Tensor | slice, attention_function: AttentionFunction
    ) -> Tensor:
        """Run the tower on `tokens` in any layout. Only `attention_function` combines different tokens."""
        x = self.token_embedding(tokens) + self.positional_embedding[positions]
        for block in self.transformer["resblocks"].children():
            x = block(x, attention_function)
        return self.ln_final(x)

    def pool(self, states: Tensor, tokens: Tensor) -> Tensor:
        """Return each caption's embedding, which is the projected state of its first end token.

        argmax finds that token, because the end token has the highest id.
        """
        rows = torch.arange(len(tokens), device=tokens.device)
        return states[rows, tokens.argmax(dim=1)] @ self.text_projection
