"""The checkpoint files of baofff/U-ViT, and those that other training scripts write of the same network."""

import argparse
import math
import pickle
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from icfg.models.file_kinds import TEXT_TO_IMAGE_UVIT, is_safetensors, kind_of
from icfg.models.registry import CLIP_TOKENS, InputShapes
from icfg.runtime.errors import UserError, require, warn
from icfg.runtime.nested import Settings

HEAD_WIDTH = 64  # The files do not record the number of heads. Every official model has heads this wide.
_MARK = "context_embed.weight"  # Of the U-ViTs, only a text-to-image one has this tensor.
_DIMENSIONS = {
    "pos_embed": 3,
    "patch_embed.proj.weight": 4,
    _MARK: 2,
    "mid_block.mlp.fc1.weight": 2,
    "final_layer.weight": 4,
}
_WRAPPERS = ("module", "_orig_mod")  # DDP and torch.compile add these to the names, at any level.
_EMA = re.compile(r"(?<![a-z])(?<!non[_-])(?<!no[_-])(?<!without[_-])ema(?![a-z])", re.IGNORECASE)
_SAVE_ALONE = "save the U-ViT's state dict alone, with `torch.save`"


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a PyTorch or safetensors file. Those in nested dicts get dotted names.

    Besides tensors and plain values, only an `argparse.Namespace` is ever unpickled.
    """
    require(path.is_file(), f"{path} is not a file")
    try:
        if is_safetensors(path):
            return safetensors.torch.load_file(path)
        with path.open("rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
            return dict(_named_tensors(torch.load(file, map_location="cpu", weights_only=True)))
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, LookupError, ValueError, OSError):
        objects = []
        with suppress(pickle.UnpicklingError, RuntimeError, EOFError, ValueError, OSError):
            objects = sorted(set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - {"argparse.Namespace"})
        require(
            not objects,
            f"{path} holds Python objects ({', '.join(objects[:3])}), and icfg reads tensors only; if you trust the "
            f"file, load it yourself and {_SAVE_ALONE}",
        )
        raise UserError(f"{path} is damaged, or is not a PyTorch or safetensors file of tensors only") from None


def _named_tensors(content: object, *keys: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield ".".join(keys), content
    elif isinstance(content, dict | list | tuple):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from _named_tensors(value, *keys, str(key))


def read_official(path: Path) -> tuple[dict[str, Tensor], Settings, InputShapes]:
    """Return the weights of the U-ViT in a file, the settings of `UViTConfig` that they imply, and their shapes."""
    # A counter such as `step` may lie among the weights. Every weight of a U-ViT has a dimension.
    weights = {name: value for name, value in _read_network(path).items() if value.ndim}
    for name, dimensions in _DIMENSIONS.items():
        fits = name in weights and weights[name].ndim == dimensions and weights[name].numel()
        require(fits, f"{path} is not a text-to-image U-ViT: it has no {name} with {dimensions} dimensions")
    for name, value in weights.items():
        require(value.is_floating_point(), f"{path} holds {name} as {value.dtype}; quantised weights are not read")
        require(value.float().isfinite().all(), f"{path} holds weights that are not finite")
    own_folder = "if icfg trained it, give the folder of its checkpoint or export, with the config.json"
    require("mid_block.attn.q_norm.weight" not in weights, f"{path} has QK-norm, unlike official U-ViTs; {own_folder}")
    positions = weights["pos_embed"].shape[1]
    side = math.isqrt(max(positions - 1 - CLIP_TOKENS, 1))
    require(
        positions == 1 + CLIP_TOKENS + side**2,
        f"{path} has {positions} positions, which are not the time, {CLIP_TOKENS} text tokens and a square of patches; "
        + own_folder,
    )
    width, channels, patch_size, _ = weights["patch_embed.proj.weight"].shape
    sizes = {
        "width": width,
        "depth": 2 * len({name.split(".")[1] for name in weights if name.startswith("in_blocks.")}),
        "patch_size": patch_size,
        "mlp_ratio": len(weights["mid_block.mlp.fc1.weight"]) / width,
    }
    return weights, sizes, InputShapes(channels, side * patch_size, CLIP_TOKENS, weights[_MARK].shape[1])


def official_heads(width: int) -> int:
    """Return the number of heads that an official model of this width has."""
    require(
        width % HEAD_WIDTH == 0,
        f"the file does not record its number of heads, and its width {width} does not split into the official heads "
        f"of {HEAD_WIDTH} channels; give the number as --model.heads, or in Python as heads=",
    )
    return width // HEAD_WIDTH


def _read_network(path: Path) -> dict[str, Tensor]:
    """Find the U-ViT among a file's tensors, under any key or prefix. Of several, the EMA is taken."""
    try:
        tensors = read_tensors(path)
    except UserError:
        _refuse_other_kinds(path)  # A Stable Diffusion .ckpt holds objects too, but they are not why it is refused.
        raise
    prefixes = [name.removesuffix("pos_embed") for name in tensors if name.split(".")[-1] == "pos_embed"]
    networks = {prefix: _under(prefix, tensors) for prefix in prefixes}
    networks = {_unwrapped(prefix): weights for prefix, weights in networks.items() if _MARK in weights}
    if not networks:
        _refuse_other_kinds(path)
        keys = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in tensors))[:8])
        held = f"tensors under {keys}" if keys else "no named tensors"
        raise UserError(f"{path} is not a text-to-image U-ViT, which has pos_embed and {_MARK}: it holds {held}")
    # ema-pytorch keeps the network that it follows beside the average, as `online_model`.
    key, *rivals = [key for key in networks if _EMA.search(key) and "online" not in key] or networks
    require(not rivals, f"{path} holds several U-ViTs, under {', '.join([key, *rivals])}; choose one and {_SAVE_ALONE}")
    if key:
        print(f"taking the weights under {key} in {path}")
    if not _EMA.search(key) and any(_EMA.search(name) for name in tensors):
        warn(f"the EMA in {path} lacks the U-ViT's tensor names, so it is not taken; to use it, {_SAVE_ALONE}")
    return networks[key]


def _refuse_other_kinds(path: Path) -> None:
    kind = kind_of(path) if path.is_file() else None
    require(kind in (None, TEXT_TO_IMAGE_UVIT), f"{path} is {kind}")


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {_unwrapped(name.removeprefix(prefix)): value for name, value in tensors.items() if name.startswith(prefix)}


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPERS)
