"""The extractors of the built-in metrics. Each takes uint8 images, (batch, 3, side, side), on the device."""

import json
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from PIL.Image import Resampling
from torch import Tensor, nn

from icfg.datasets.manifest import Dataset
from icfg.evaluation.extraction import Crop
from icfg.evaluation.inception_weights import inception_weights
from icfg.evaluation.metrics import CMMD_OFFICIAL, CMMD_REFERENCE_COUNT, Cmmd, FdResNet
from icfg.evaluation.reference import reference_path
from icfg.models.config import OpenClipModel
from icfg.models.hub import fingerprint, locate
from icfg.models.images import IMAGENET_MEAN, IMAGENET_STD, bicubic, normalised
from icfg.models.official import read_tensors
from icfg.models.registry import ClipModel
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError, require, warn_for_all
from icfg.runtime.precision import inference_precision

DINOV2_OFFICIAL, DINOV2_TIMM = "dinov2-official", "dinov2"  # The statistics and scores of the two never mix.
CMMD_VISION = {"image_size": 336, "patch_size": 14, "width": 1024, "layers": 24}


class Inception(nn.Module):
    """clean-fid's network for `mode`, behind a batched equivalent of its resizer."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        from cleanfid import downloads_helper, inception_pytorch, inception_torchscript

        self.statistics_name, self.clean = f"inception-{mode}", mode == "clean"
        url = downloads_helper.inception_url if self.clean else inception_pytorch.FID_WEIGHTS_URL
        path, checksum = inception_weights(url)
        try:
            if self.clean:
                self.network = inception_torchscript.InceptionV3W(str(path.parent), download=False)
            else:
                read_tensors(path)  # This check comes first, because clean-fid would unpickle anything.
                self.network = inception_pytorch.InceptionV3(output_blocks=[3], resize_input=False)
        except RuntimeError as error:
            raise UserError(f"{path} is damaged, or is another network than FID's; delete it") from error
        self.fingerprint = checksum[:16]

    def forward(self, images: Tensor, prompts: Sequence[str] = ()) -> Tensor:
        if self.clean:
            return self.network(bicubic(images, 299).contiguous())
        return self.network(F.interpolate(images.float(), (299, 299), mode="bilinear") / 255)[0].flatten(1)


class Dinov2(nn.Module):
    """The class token, of the image at `grid` × `grid` patches. The usual 16 patches are 224 pixels.

    With `timm_positions`, the position embeddings are resized as timm does it, to match statistics taken that way.
    """

    def __init__(self, source: str, timm_positions: bool = False, grid: int = 16) -> None:
        super().__init__()
        from icfg.models.dinov2 import Dinov2Network  # It imports timm, which is slow to import.

        self.dinov2 = Dinov2Network(source, grid, timm_positions)
        self.fingerprint = self.dinov2.fingerprint
        self.statistics_name = DINOV2_TIMM if timm_positions else DINOV2_OFFICIAL
        if grid != 16:
            self.statistics_name += f"-{self.dinov2.size}"

    def forward(self, images: Tensor, prompts: Sequence[str] = ()) -> Tensor:
        return self.dinov2.class_token(images)


def load_dinov2(source: str, dataset: Dataset | None) -> Dinov2:
    """Load DINOv2 to match the data set's statistics. Those of version 0.1 resized the positions as timm does."""
    if dataset and _has_only_legacy_statistics(dataset, DINOV2_TIMM, DINOV2_OFFICIAL):
        warn_for_all(
            f"the DINOv2 statistics in {dataset.folder} were taken with timm's position embeddings, so fd_dinov2 "
            "uses those too and does not match dgm-eval's; rerun tools/prepare.py to change to the official ones"
        )
        return Dinov2(source, timm_positions=True)
    return Dinov2(source, timm_positions=False)


class ResNetStage(nn.Module):
    """The mean output of a ResNet's third stage, for the image at 128×128. It has 256 channels in ResNet-18."""

    def __init__(self, source: str) -> None:
        super().__init__()
        import timm  # It is slow to import, and the other extractors do without it.

        weights, config = locate(source, "model.safetensors"), locate(source, "config.json")
        self.fingerprint = fingerprint(weights)
        try:
            if "resnet" not in json.loads(config.read_bytes())["architecture"]:
                raise KeyError
            self.network = timm.create_model(
                f"local-dir:{config.parent}", pretrained=True, features_only=True, out_indices=[3]
            )
        except (KeyError, ValueError, RuntimeError) as error:
            raise UserError(f"{source} is not a ResNet in timm's format, such as {FdResNet.model}") from error

    def forward(self, images: Tensor, prompts: Sequence[str] = ()) -> Tensor:
        (stage,) = self.network(normalised(images, 128, IMAGENET_MEAN, IMAGENET_STD))
        return stage.mean(dim=(2, 3))


class Thumbnails(nn.Module):
    """The image at 6×6. That is enough for the toy data set, and needs no weights."""

    statistics_name = fingerprint = "pixels"

    def forward(self, images: Tensor, prompts: Sequence[str] = ()) -> Tensor:
        return F.adaptive_avg_pool2d(images / 255, 6).flatten(1)


class ClipSimilarity(nn.Module):
    """100 times the cosine of each image and its prompt. A negative one counts as 0."""

    def __init__(self, clip: ClipModel, pipeline: Pipeline | None) -> None:
        super().__init__()
        self.image_tower = clip.load_image_tower()
        self.fingerprint, self._pipeline = self.image_tower.fingerprint, pipeline
        # If the pipeline conditions on this very model, its text tower serves, and stays on its device.
        is_shared = pipeline is not None and pipeline.text_encoder.states_key == self.fingerprint
        self.text_tower = None if is_shared else clip.load_text_tower()

    def forward(self, images: Tensor, prompts: Sequence[str]) -> Tensor:
        pipeline = self._pipeline
        text_tower: Any = pipeline.text_encoder if pipeline and self.text_tower is None else self.text_tower
        with inference_precision(images.device, pipeline.metadata.sampler.precision if pipeline else "auto"):
            image_embeddings, text_embeddings = self.image_tower.embed(images), text_tower.embed(prompts)
        return 100 * (image_embeddings * text_embeddings).sum(dim=1).clamp(min=0)


class ClipEmbeddings(nn.Module):
    """The unit vectors of a CLIP image tower."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower, self.fingerprint = tower, tower.fingerprint

    def forward(self, images: Tensor, prompts: Sequence[str] = ()) -> Tensor:
        return self.tower.embed(images)


class CmmdEmbeddings(ClipEmbeddings):
    """CLIP embeddings as in CMMD's published code, which resizes each image file once, to the model's input size."""

    reference_limit = CMMD_REFERENCE_COUNT

    def __init__(self, tower: Any) -> None:
        super().__init__(tower)
        self.statistics_name = f"{CMMD_OFFICIAL}-{self.fingerprint}"
        self.file_crop = Crop(tower.size, Resampling.BICUBIC, "centre crop, bicubic")


def load_cmmd_clip(source: str, dataset: Dataset | None) -> ClipEmbeddings:
    """Load the model that defines CMMD. With any other, the distance would be another number under the same name."""
    tower = OpenClipModel(source).load_image_tower()
    settings = json.loads(locate(source, "open_clip_config.json").read_bytes())["model_cfg"]
    require(
        settings.get("quick_gelu") and settings["vision_cfg"].items() >= CMMD_VISION.items(),
        f"CMMD is defined by OpenAI's CLIP ViT-L/14 at 336 px ({Cmmd.model}), and {source} is another model; "
        "the metric clip_mmd takes the same distance with encoders.clip",
    )
    extractor = CmmdEmbeddings(tower)
    if dataset and _has_only_legacy_statistics(dataset, f"cmmd-{tower.fingerprint}", extractor.statistics_name):
        warn_for_all(
            f"the CMMD statistics in {dataset.folder} are of at most 10,000 images at data.resolution="
            f"{dataset.manifest.resolution}, so cmmd does not match the published code; rerun tools/prepare.py to add "
            "statistics that do"
        )
        return ClipEmbeddings(tower)
    return extractor


def _has_only_legacy_statistics(dataset: Dataset, legacy_name: str, current_name: str) -> bool:
    return reference_path(dataset, legacy_name).exists() and not reference_path(dataset, current_name).exists()
