"""Tells what a file of weights is, for the message that refuses it. It loads no tensor, and does not import torch."""

import pickletools
import re
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

TEXT_TO_IMAGE_UVIT = "a text-to-image U-ViT without icfg's config.json; make a run of it with tools/convert.py import"
# The first pattern that any name in the file matches decides. Each text says what the file is, and the way in.
_KINDS = {
    r"lora[._](A|B|up|down)\b": (
        "a LoRA adapter; if icfg wrote it, give its folder, and otherwise merge it into its pipeline with diffusers' "
        "`load_lora_weights`, `fuse_lora` and `unload_lora_weights`, and give the folder that `save_pretrained` writes"
    ),
    r"^conditioner\.embedders\.": (
        "a single-file SDXL; load it with diffusers' `StableDiffusionXLPipeline.from_single_file`, and call `use_icfg`"
    ),
    r"^model\.diffusion_model\.": (
        "a single-file Stable Diffusion; load it with diffusers' `StableDiffusionPipeline.from_single_file`, and give "
        "the folder that `save_pretrained` writes"
    ),
    r"\bcontext_embed\.weight$": TEXT_TO_IMAGE_UVIT,
    r"\blabel_emb\.weight$": "a class-conditional network; icfg needs a text-to-image one, like mscoco_uvit_small.pth",
    r"\bin_blocks\.0\.": "not a text-to-image U-ViT, as it has no context_embed; take one like mscoco_uvit_small.pth",
    r"^(encoder|decoder)\.conv_in\.": (
        "a VAE; give a VAE as --encoders.autoencoder, by the hub name or folder of a diffusers AutoencoderKL"
    ),
    r"^down_blocks\.|\btoken_embedding\.": (
        "a U-Net, a ControlNet or a text encoder alone; give the folder of a whole pipeline, with its model_index.json"
    ),
    r"^mu\.npy$": "a file of FID statistics; bring it in with tools/convert.py statistics",
}


def is_safetensors(path: Path) -> bool:
    """Tell by the content, whatever the file's name. The JSON header follows the eight bytes of its length."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def kind_of(path: Path) -> str | None:
    """Return the words that follow "the file is", or None if the file is of no known kind."""
    names = _names_in(path)
    return next((kind for pattern, kind in _KINDS.items() if any(re.search(pattern, name) for name in names)), None)


def _names_in(path: Path) -> list[str]:
    """Return the names of the tensors, among other texts. A pickle is only scanned, so nothing in it runs."""
    try:
        if is_safetensors(path):
            with safe_open(path, "numpy") as file:
                return list(file.keys())
        with zipfile.ZipFile(path) as archive:
            pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
            texts = [value for data in pickles for _, value, _ in pickletools.genops(data) if isinstance(value, str)]
            return texts or archive.namelist()
    except (SafetensorError, zipfile.BadZipFile, ValueError):
        return []
