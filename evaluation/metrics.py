"""Where metrics plug in, and the built-in ones. Nothing here imports torch until an extractor is loaded."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

from icfg.runtime.errors import require
from icfg.runtime.registry import Registry
from icfg.runtime.sections import ModelName

if TYPE_CHECKING:
    from torch import Tensor

    from icfg.datasets.manifest import Dataset
    from icfg.evaluation.config import EvaluationConfig
    from icfg.evaluation.reference import Reference
    from icfg.models.config import EncodersConfig
    from icfg.models.registry import ClipModel
    from icfg.pipeline import Pipeline

# A reference keeps this many rows, at even spacing. All of COCO's Inception features would take 330 MB.
KEPT_FEATURES = 10_000
CMMD_REFERENCE_COUNT = 30_000  # The published command's --max_count.
CMMD_OFFICIAL = "cmmd-official"  # The prefix of the statistics that are preprocessed as in CMMD's published code.

# A module or a function from uint8 images, (batch, 3, side, side), and their prompts to a value or a row for each.
Extractor = Callable[["Tensor", Sequence[str]], "Tensor"]


@dataclass(frozen=True)
class MetricContext:
    """What a metric may need to load its extractor.

    In preparation, there is no data set and no pipeline yet. For a folder of images, there is no pipeline, and
    with reference images in `evaluation.reference` there may be no dataset.
    """

    settings: "EvaluationConfig"
    encoders: "EncodersConfig"
    dataset: "Dataset | None" = None
    pipeline: "Pipeline | None" = None

    def get_reference_dataset(self) -> "Dataset | None":
        """Return the dataset, if its stored statistics are the reference."""
        return None if self.settings.get_reference_images_path() else self.dataset


class Metric(Protocol):
    """A score of a set of generated images: what is extracted from each, and how that is reduced to one number."""

    label: ClassVar[str]  # The metric's name in reports.
    lower_is_better: ClassVar[bool]  # It decides which checkpoint is the best, and so which one pruning keeps.
    needs_reference: ClassVar[bool] = False  # Whether preparation must run the extractor on the validation images.
    needs_prompts: ClassVar[bool] = False  # Whether to leave the metric out for a folder of images without prompts.
    extractor_key: ClassVar[str | None] = None  # Set beside `load`. Metrics with one key share one extractor.
    jackknife: ClassVar[bool] = True  # Whether `reduce` is cheap enough to run ten more times, for intervals.

    @abstractmethod
    def load(self, context: MetricContext) -> Extractor:
        """Return the extractor. A module is moved to the images' device."""

    @abstractmethod
    def reduce(self, values: "Tensor", reference: "Reference") -> float:
        """Turn the extractor's float64 rows into the score. `reference` is empty unless `needs_reference` is set."""

    def too_few_samples(self, values: "Tensor", reference: "Reference") -> bool:
        """Tell whether the score should be marked as resting on too few images."""
        return False

    def chance(self) -> float | None:
        """For a score that is a share of the images, return the share that chance would give."""
        return None


METRICS: Registry[Metric] = Registry(Metric, built_in=["icfg.toy.entries"])


class FrechetMetric(Metric):
    """The base of the Fréchet distances between the features of generated and of real images."""

    lower_is_better = True
    needs_reference = True

    def reduce(self, values: "Tensor", reference: "Reference") -> float:
        return reference.frechet_distance(values)

    def too_few_samples(self, values: "Tensor", reference: "Reference") -> bool:
        """With no more images than features, a covariance has less than full rank."""
        images, features = values.shape
        return min(images, reference.count or images) <= features


class MmdMetric(Metric):
    """The base of the distances that compare CLIP embeddings with CMMD's Gaussian kernel."""

    lower_is_better = True
    needs_reference = True
    jackknife = False

    def reduce(self, values: "Tensor", reference: "Reference") -> float:
        from icfg.evaluation.distances import gaussian_mmd

        return gaussian_mmd(values, reference.features)


@dataclass(frozen=True)
class ManifoldMetric(Metric):
    """The base of precision and recall (Kynkäänniemi et al., 2019).

    Args:
        neighbours: The ball around each image reaches to this many other images of its set.
    """

    lower_is_better = False
    needs_reference = True
    extractor_key = "inception"
    jackknife = False  # Leaving images out would also widen the balls.

    neighbours: int = 3

    def __post_init__(self) -> None:
        require(1 <= self.neighbours <= 1000, f"neighbours must lie between 1 and 1,000, not {self.neighbours}")

    def load(self, context: MetricContext) -> Extractor:
        return Fid().load(context)

    def too_few_samples(self, values: "Tensor", reference: "Reference") -> bool:
        return min(len(values), reference.count or len(values)) <= self.neighbours


@METRICS.register("fid")
@dataclass(frozen=True)
class Fid(FrechetMetric):
    """The Fréchet Inception distance."""

    label = "FID"
    extractor_key = "inception"

    def load(self, context: MetricContext) -> Extractor:
        from icfg.evaluation.extractors import Inception

        return Inception(context.settings.fid_mode)


@METRICS.register("kid")
@dataclass(frozen=True)
class Kid(Metric):
    """The kernel Inception distance. It is unbiased for any number of samples."""

    label = "KID"
    lower_is_better = True
    needs_reference = True
    extractor_key = "inception"
    jackknife = False

    def load(self, context: MetricContext) -> Extractor:
        return Fid().load(context)

    def reduce(self, values: "Tensor", reference: "Reference") -> float:
        from icfg.evaluation.distances import kernel_distance

        return kernel_distance(values, reference.features)


@METRICS.register("fd_dinov2")
@dataclass(frozen=True)
class FdDinov2(FrechetMetric):
    """The Fréchet distance of DINOv2's class tokens."""

    label = "FD-DINOv2"
    extractor_key = "dinov2"

    def load(self, context: MetricContext) -> Extractor:
        from icfg.evaluation.extractors import load_dinov2

        return load_dinov2(context.settings.dinov2, context.get_reference_dataset())


@METRICS.register("fd_dinov2_112", replaceable=True)
@dataclass(frozen=True)
class FdDinov2Small(FrechetMetric):
    """The Fréchet distance of DINOv2's class tokens at 112×112. For small images, it takes a quarter of the time."""

    label = "FD-DINOv2 at 112"
    extractor_key = "dinov2_112"

    def load(self, context: MetricContext) -> Extractor:
        from icfg.evaluation.extractors import Dinov2

        return Dinov2(context.settings.dinov2, grid=8)


@METRICS.register("fd_resnet", replaceable=True)
@dataclass(frozen=True)
class FdResNet(FrechetMetric):
    """The Fréchet distance of a ResNet's middle features. It is a cheap second opinion on small images.

    Args:
        model: A timm ResNet by hub name or folder.
    """

    HARMLESS = ("model",)  # The name may change, as scores know the network by its weights.
    label = "FD-ResNet"

    model: ModelName = "timm/resnet18.a1_in1k"

    def load(self, context: MetricContext) -> Extractor:
        from icfg.evaluation.extractors import ResNetStage

        return ResNetStage(self.model)


@METRICS.register("clip_score")
@dataclass(frozen=True)
class ClipScore(Metric):
    """The mean CLIP similarity of the images and their prompts, times 100."""

    label = "CLIP score"
    extractor_key = "clip_score"
    lower_is_better = False
    needs_prompts = True

    def load(self, context: MetricContext) -> Extractor:
        from icfg.evaluation.extractors import ClipSimilarity

        return ClipSimilarity(_real_clip(context.encoders, "clip_score"), context.pipeline)

    def reduce(self, values: "Tensor", reference: "Reference") -> float:
        return float(values.mean())


@METRICS.register("cmmd", replaceable=True)
@dataclass(frozen=True)
class Cmmd(MmdMetric):
    """CMMD (Jayasumana et al., 2024), with its own model: OpenAI's CLIP ViT-L/14 at 336×336.

    Args:
        model: That model in open_clip's format, by hub name or folder. For another CLIP, use clip_mmd.
    """

    HARMLESS = ("model",)
    label = "CMMD"
    extractor_key = "cmmd"

    model: ModelName = "timm/vit_large_patch14_clip_336.openai"

    def load(self, context: MetricContext) -> Extractor:
        from icfg.evaluation.extractors import load_cmmd_clip

        return load_cmmd_clip(self.model, context.get_reference_dataset())


@METRICS.register("clip_mmd", replaceable=True)
@dataclass(frozen=True)
class ClipMmd(MmdMetric):
    """CMMD's distance on the embeddings of `encoders.clip`. It does not compare with published values of CMMD."""

    label = "CLIP-MMD"
    extractor_key = "clip_mmd"

    def load(self, context: MetricContext) -> Extractor:
        from icfg.evaluation.extractors import ClipEmbeddings

        return ClipEmbeddings(_real_clip(context.encoders, "clip_mmd").load_image_tower())


def _real_clip(encoders: "EncodersConfig", metric: str) -> "ClipModel":
    require(encoders.clip_model.gives_clip_score, f"{metric} needs CLIP, and encoders.clip is {encoders.clip}")
    return encoders.clip_model


@METRICS.register("precision", replaceable=True)
@dataclass(frozen=True)
class Precision(ManifoldMetric):
    """The share of the generated images that lie in the manifold of the real ones, on FID's features."""

    label = "precision"

    def reduce(self, values: "Tensor", reference: "Reference") -> float:
        from icfg.evaluation.neighbours import share_within

        return share_within(values, reference.features, self.neighbours)


@METRICS.register("recall", replaceable=True)
@dataclass(frozen=True)
class Recall(ManifoldMetric):
    """The share of the real images that lie in the manifold of the generated ones, on FID's features."""

    label = "recall"

    def reduce(self, values: "Tensor", reference: "Reference") -> float:
        from icfg.evaluation.neighbours import share_within

        return share_within(reference.features, values, self.neighbours)


@METRICS.register("precision_dinov2", replaceable=True)
@dataclass(frozen=True)
class PrecisionDinov2(Precision):
    """Precision on the features of fd_dinov2.

    Args:
        neighbours: The k of the k-nearest-neighbor radius around each image. The default is dgm-eval's.
    """

    label = "precision (DINOv2)"
    extractor_key = "dinov2"

    neighbours: int = 5

    def load(self, context: MetricContext) -> Extractor:
        return FdDinov2().load(context)


@METRICS.register("recall_dinov2", replaceable=True)
@dataclass(frozen=True)
class RecallDinov2(Recall):
    """Recall on the features of fd_dinov2.

    Args:
        neighbours: The k of the k-nearest-neighbor radius around each image. The default is dgm-eval's.
    """

    label = "recall (DINOv2)"
    extractor_key = "dinov2"

    neighbours: int = 5

    def load(self, context: MetricContext) -> Extractor:
        return FdDinov2().load(context)


@METRICS.register("fd_pixels")
@dataclass(frozen=True)
class FdPixels(FrechetMetric):
    """The Fréchet distance of 6×6 thumbnails."""

    label = "FD-pixels"
    extractor_key = "pixels"

    def load(self, context: MetricContext) -> Extractor:
        from icfg.evaluation.extractors import Thumbnails

        return Thumbnails()
