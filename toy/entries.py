"""The toy data set's source, stand-in for CLIP and metric. They are registered as a plugin's would be."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icfg.datasets.sources.registry import SOURCES, SourceReader
from icfg.evaluation.metrics import METRICS, Extractor, Metric, MetricContext
from icfg.models.registry import CLIP_MODELS, ClipModel
from icfg.runtime.errors import require

if TYPE_CHECKING:  # Settings load without torch.
    from torch import Tensor

    from icfg.datasets.config import DataConfig
    from icfg.datasets.sources import Source
    from icfg.evaluation.reference import Reference


@SOURCES.register("scenes")
@dataclass(frozen=True)
class Scenes(SourceReader):
    """The toy data set.

    Args:
        scenes: Number of training images to draw. An eighth as many are held out.
    """

    scenes: int = 4096

    def __post_init__(self) -> None:
        require(16 <= self.scenes <= 10**7, f"data.scenes must lie between 16 and 10,000,000, not {self.scenes}")

    def open(self, path: Path | None, data: "DataConfig", limit: int | None) -> "Source":
        from icfg.toy.listing import scene_source

        require(path is None, f"the toy data set reads no files, so {path} would be ignored; leave out data.source")
        return scene_source(self.scenes, data.resolution, limit)


@CLIP_MODELS.register("scene-words")
@dataclass(frozen=True)
class SceneClip(ClipModel):
    """A stand-in for CLIP that needs no weights."""

    gives_clip_score = False
    default_source = "scenes"

    def load_text_tower(self) -> Any:
        from icfg.toy.encoders import SceneWords

        return SceneWords()

    def load_image_tower(self) -> Any:
        from icfg.toy.encoders import SceneReader

        return SceneReader()


@METRICS.register("accuracy")
@dataclass(frozen=True)
class Accuracy(Metric):
    """The share of images that show their prompt's colour, shape and corner."""

    label = "accuracy"
    extractor_key = "accuracy"
    lower_is_better = False
    needs_prompts = True

    def load(self, context: MetricContext) -> Extractor:
        from icfg.toy.encoders import FollowsPrompt
        from icfg.toy.scenes import Scene

        caption = context.dataset.split("val")[0].captions[0] if context.dataset else ""
        require(caption == Scene.parse(caption).caption, "accuracy can only be taken on the toy data set")
        return FollowsPrompt()

    def reduce(self, values: "Tensor", reference: "Reference") -> float:
        return float(values.mean())

    def chance(self) -> float:
        from icfg.toy.scenes import CHANCE

        return CHANCE
