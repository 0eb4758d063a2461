"""The `lineage` section of the config."""

from dataclasses import dataclass

from icfg.runtime.sections import LocalPath
from icfg.runtime.type_checks import check_types


@dataclass(frozen=True)
class LineageConfig:
    """The overlap check, for weights that store no signatures of their training images.

    Args:
        data_paths: Prepared datasets that the weights or their ancestors were trained on, if those have moved or were
            not recorded.
        assume_disjoint: The ID of a validation split, as the error message gives it. Training sets that cannot be
            compared with that split are assumed to hold none of its images. A detected overlap is still an error.
    """

    data_paths: tuple[LocalPath, ...] = ()
    assume_disjoint: str | None = None

    def __post_init__(self) -> None:
        check_types(self, "lineage")
