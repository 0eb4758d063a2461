"""A checkpoint with the names and shapes of baofff/U-ViT's libs/uvit_t2i.py, filled from a seed."""

import numpy as np
import torch


def official_weights(width=128, depth=4, channels=4, size=8, patch=2, text_width=24):
    shapes = {
        "pos_embed": (1, 1 + 77 + (size // patch) ** 2, width),
        "patch_embed.proj.weight": (width, channels, patch, patch),
        "context_embed.weight": (width, text_width),
        "norm.weight": (width,),
        "decoder_pred.weight": (patch * patch * channels, width),
        "final_layer.weight": (channels, channels, 3, 3),
    }
    blocks = ["mid_block", *(f"{side}_blocks.{n}" for side in ("in", "out") for n in range(depth // 2))]
    for block in blocks:
        shapes |= {f"{block}.norm1.weight": (width,), f"{block}.norm2.weight": (width,)}
        shapes |= {f"{block}.attn.qkv.weight": (3 * width, width), f"{block}.attn.proj.weight": (width, width)}
        shapes |= {f"{block}.mlp.fc1.weight": (4 * width, width), f"{block}.mlp.fc2.weight": (width, 4 * width)}
        if block.startswith("out"):
            shapes[f"{block}.skip_linear.weight"] = (width, 2 * width)
    biased = [name for name in shapes if name.endswith("weight") and "qkv" not in name]
    shapes |= {name.replace("weight", "bias"): shapes[name][:1] for name in biased}
    random = np.random.RandomState(0)

    def draw(name):
        return torch.tensor(0.1 * random.standard_normal(shapes[name]) + ("norm" in name and "weight" in name)).float()

    return {name: draw(name) for name in sorted(shapes)}


def official_inputs():
    random = np.random.RandomState(1)
    x, text = (torch.tensor(random.standard_normal(shape)).float() for shape in [(2, 4, 8, 8), (2, 77, 24)])
    return x, torch.tensor([1.0, 731.5]), text
