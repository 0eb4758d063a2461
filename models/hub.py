"""Finds pretrained weights by hub name or local folder, and fingerprints them. This module does not import torch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from icfg.models.local_names import PREFIX
from icfg.runtime.errors import UserError, require
from icfg.runtime.files import naming_write_errors
from icfg.runtime.fingerprints import tensors_fingerprint
from icfg.runtime.hub_errors import describe_hub_error

# This is the advice for a model that lacks a file. The keys are the start of that file's name.
_REMEDIES = {
    "open_clip": "name a model in open_clip's format, such as timm/vit_large_patch14_clip_224.openai",
    "model_index": "name an export of tools/convert.py, or a Stable Diffusion pipeline in diffusers' format",
}
_OTHER_REMEDY = "name a model of the kind that this setting takes, with safetensors weights"


def locate(name: str, filename: str, *alternatives: str, variants: Sequence[str] = (), missing: str = "") -> Path:
    """Find `filename`, or else one of its alternatives, in the folder or Hugging Face repository called `name`.

    A file in Hugging Face's cache is used without a network request. A download may move the cache to a newer revision.
    So locate a model's weights first, and then the small files that must be in the same folder.

    `alternatives` have the same content as `filename`. `variants` have other content, such as fp16 weights, so one is
    used only if the model is known to lack every file before it. The result then does not depend on the cache.
    `missing` replaces the usual message for a model that has none of the files.
    """
    filenames = (filename, *alternatives, *variants)
    if Path(name).is_dir():
        found = [Path(name, file) for file in filenames if Path(name, file).is_file()]
        require(found, missing or _missing_file_message(name, filenames))
        return found[0]
    require(
        not name.startswith(PREFIX),
        f"{name} stands for a folder on the machine that exported these weights; say where that model is here, with "
        "--encoders.autoencoder, --encoders.clip or --model.stable_diffusion",
    )
    require(not name.startswith(("/", ".", "~")), f"{name} is not a folder")
    owner, _, rest = name.partition("/")
    repository, _, subfolder = rest.partition("/")  # A name like owner/repository/vae means one part of a pipeline.
    if subfolder:
        name, filenames = f"{owner}/{repository}", tuple(f"{subfolder}/{file}" for file in filenames)
    path = _from_hub(name, filenames, first_variant_index=1 + len(alternatives))
    if path is None:
        raise UserError(missing or _missing_file_message(name, filenames))
    return path


def _from_hub(repository: str, filenames: tuple[str, ...], first_variant_index: int) -> Path | None:
    """Return the first of the files that is in the cache, or else download the first that the repository has."""
    import huggingface_hub as hub  # This import is slow, and local folders do not need it.

    cached = None
    try:
        # Each answer is a path, a mark for a file that the hub is known to lack, or None if nothing is known.
        answers = [hub.try_to_load_from_cache(repository, file) for file in filenames]
        cached = next((answer for answer in answers if isinstance(answer, str)), None)
        index = answers.index(cached) if cached else 0
        if cached and (index < first_variant_index or None not in answers[:index]):
            return Path(cached)
        for file in filenames:
            try:
                with naming_write_errors(hub.constants.HF_HUB_CACHE):
                    return Path(hub.hf_hub_download(repository, file))
            except hub.errors.RemoteEntryNotFoundError:
                continue
    except Exception as error:  # If a proxy refuses the request, the HTTP client raises its own error types.
        message = describe_hub_error(repository, error, filenames[0])
        if cached:
            snapshot_directory = cached.removesuffix(str(Path(filenames[index])))
            message += f". The cached {filenames[index]} has other weights; to use it, give {snapshot_directory}"
        raise UserError(message) from None
    return None


def _missing_file_message(name: str, filenames: tuple[str, ...]) -> str:
    if filenames[0].endswith(".safetensors") and (pickles := sorted(Path(name).glob("*.bin"))):
        pickle_name = pickles[0].name
        return (
            f"{name} has no {filenames[0]}, and icfg does not unpickle {pickle_name}; in that directory, run "
            f"safetensors.torch.save_file(torch.load({pickle_name!r}, weights_only=True), {filenames[0]!r})"
        )
    remedies = (remedy for start, remedy in _REMEDIES.items() if Path(filenames[0]).name.startswith(start))
    return f"{name} has no {' or '.join(filenames)}; {next(remedies, _OTHER_REMEDY)}"


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open a safetensors file, and refuse a damaged one."""
    try:
        opened = safe_open(path, "pt")
    except SafetensorError as error:
        remedy = "download it again, or run `git lfs pull` if it is only a pointer"
        raise UserError(f"{path} is damaged ({error}); {remedy}") from None
    with opened as file:
        yield file


def fingerprint(*paths: Path) -> str:
    """Return a hash that identifies the weights in safetensors files, whatever their paths and however they are split.

    Only the start of each tensor is read.
    """
    with ExitStack() as stack:
        files = [stack.enter_context(open_tensors(path)) for path in paths]
        holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        return tensors_fingerprint((name, holders[name].get_tensor(name)) for name in sorted(holders))
