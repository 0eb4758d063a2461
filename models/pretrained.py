"""Loads a diffusers or transformers model from its safetensors files, whole or in shards, and of any usual variant."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from icfg.models.hub import fingerprint, locate, open_tensors
from icfg.runtime.errors import UserError, require, warn_for_all

_PRECISIONS, _OTHER_WEIGHTS = ("fp32", "fp16", "bf16"), ("ema", "non_ema")  # The variants, from the best to the worst.


def weight_files(name: str, stem: str) -> list[Path]:
    """Return the files with the weights `stem`, such as "unet/diffusion_pytorch_model", of the model `name`."""
    layouts = [[f"{stem}.safetensors", f"{stem}.safetensors.index.json"]]
    for variant in (*_PRECISIONS, *_OTHER_WEIGHTS):  # Earlier releases of diffusers gave the index the last name.
        indexes = [f"{stem}.safetensors.index.{variant}.json", f"{stem}.safetensors.{variant}.index.json"]
        layouts.append([f"{stem}.{variant}.safetensors", *indexes])
    variants = [file for layout in layouts[1:] for file in layout]
    found = locate(name, *layouts[0], variants=variants, missing=_missing_weights_message(name, stem))
    if found.suffix == ".json":
        return _shards(name, stem, found)
    # Saving shards over a whole file leaves that file behind. diffusers then reads one, and transformers the other.
    _, *indexes = next(layout for layout in layouts if Path(layout[0]).name == found.name)
    for index in (Path(name, file) for file in indexes):
        require(
            not index.is_file() or fingerprint(*_shards(name, stem, index)) == fingerprint(found),
            f"{found} and the shards of {index.name} hold different weights; delete the older of the two",
        )
    return [found]


def _missing_weights_message(name: str, stem: str) -> str:
    held = sorted(path.name for path in Path(name, stem).parent.glob("*") if path.name != "config.json")
    return (
        f"{name} has no {stem}.safetensors, nor an index of its shards, nor a variant such as .fp16"
        + (f", but only {', '.join(held[:4])}" if held else "")
        + "; to convert .bin files or another variant, load the model with diffusers' `from_pretrained`, and write it "
        "to a new folder with `save_pretrained`"
    )


def _shards(name: str, stem: str, index: Path) -> list[Path]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        files = sorted({str(Path(stem).with_name(file)) for file in weight_map.values()})
    except (ValueError, LookupError, TypeError, AttributeError):
        files = []
    require(files, f"{index} is damaged: it does not list the shards; download it again")
    return [
        locate(name, file, missing=f"{name} lacks the shard {file}, which {index.name} lists; download it again")
        for file in files
    ]


def load_pretrained(kind: Any, name: str, stem: str) -> Any:
    """Load a model of the class `kind` in float32, and refuse it if any tensor is missing.

    diffusers and transformers would fill missing tensors with random values.
    """
    files = weight_files(name, stem)
    config = locate(name, str(Path(stem).with_name("config.json")))
    if any(f".{variant}" in files[0].name for variant in _OTHER_WEIGHTS):
        warn_for_all(f"{name} lacks its usual weights, so {files[0].name} is taken")
    origin = files[0] if len(files) == 1 else files[0].parent
    with TemporaryDirectory() as folder:
        _link_under_plain_names(Path(folder), config, files, f"{Path(stem).name}.safetensors")
        try:
            model, loading_info = kind.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        except (ValueError, RuntimeError) as error:
            raise UserError(f"the weights in {origin} do not fit their config.json") from error
        except OSError as error:  # The library's message would name the temporary folder.
            raise UserError(f"{config} or the weights beside it are damaged; download them again") from error
    require(not loading_info["missing_keys"], f"{origin} lacks {', '.join(sorted(loading_info['missing_keys'])[:3])}")
    return model


def _link_under_plain_names(folder: Path, config: Path, files: list[Path], plain_name: str) -> None:
    """Make `folder` a model of exactly these files. Each library has its own rules for choosing among variants."""
    (folder / config.name).symlink_to(config.absolute())
    if len(files) == 1:
        (folder / plain_name).symlink_to(files[0].absolute())
        return
    # The index is made anew, because diffusers trusts one that lists a tensor which the shards lack.
    weight_map: dict[str, str] = {}
    for path in files:
        (folder / path.name).symlink_to(path.absolute())
        with open_tensors(path) as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
    (folder / f"{plain_name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
