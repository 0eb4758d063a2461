"""The one check that no score or validation loss uses images that the weights or their ancestors were trained on."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from icfg.datasets.manifest import Dataset
from icfg.datasets.signatures import is_redacted
from icfg.evaluation.image_search import QueryImages, search_images
from icfg.evaluation.lineage_config import LineageConfig
from icfg.runtime import processes
from icfg.runtime.errors import UserError, warn_for_all
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.lineage import Lineage, add_dataset, load_signatures, read_lineage
from icfg.storage.training_sets import TrainingSet

TRAINING_REMEDY = (
    "To train with no score and no validation loss instead, give --evaluation.every 0 --train.validate_every 0"
)


class OverlapCheck:
    """Compares the validation split of one dataset with training sets, each of them once."""

    def __init__(self, dataset: Dataset, config: LineageConfig, remedy: str | None = None) -> None:
        """`remedy` replaces the advice to prepare the source again, for a caller that cannot use other data."""
        self._dataset, self._config, self._remedy = dataset, config, remedy
        self._validation_content = dataset.manifest.splits["val"].content
        self._accepted_keys: set[str] = set()

    def verify_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Raise UserError unless `checkpoint` may be scored on the validation split."""
        # An export of release 0.7 or earlier records no data at all, and is scored as official weights are.
        self.verify(read_lineage(checkpoint), str(checkpoint.folder), allow_unrecorded=not checkpoint.metadata.recipe)

    def verify(
        self, lineage: Lineage, weights_name: str, *, for_training: bool = False, allow_unrecorded: bool = False
    ) -> Lineage:
        """Raise UserError if a training set has, or may have, a validation image. Otherwise return the lineage.

        The returned lineage records each successful comparison, so checkpoints that store it need none again.
        """
        if any(each.content is None and not self._is_disjoint(each) for each in lineage):
            lineage = fill_unrecorded(lineage, self._config)
        pending = [each for each in lineage if each.key not in self._accepted_keys and not self._is_disjoint(each)]
        masks = {each.key: search_images(self._queries, each, "train", self._config.data_paths) for each in pending}
        compared = {key: mask for key, mask in masks.items() if mask is not None}
        suffix = f". {TRAINING_REMEDY}" if for_training else ""
        if any(mask.any() for mask in compared.values()):
            raise UserError(self._describe_overlap(np.any(list(compared.values()), axis=0), weights_name) + suffix)
        for training_set in (each for each in pending if each.key not in compared):
            problem = self._describe_unverifiable(training_set, weights_name)
            if self._config.assume_disjoint == self._split_id:
                warn_for_all(f"{problem}. lineage.assume_disjoint={self._split_id} states that there is none")
            elif allow_unrecorded and training_set.content is None:
                warn_for_all(f"{problem}. To check it, give their prepared data as --lineage.data_paths '[DIR]'")
            else:
                raise UserError(
                    f"{problem}. Give the location of that prepared data as --lineage.data_paths '[DIR]' or, if you "
                    f"know that it holds none of these images, --lineage.assume_disjoint {self._split_id}{suffix}"
                )
        for training_set in (each for each in pending if each.key in compared):
            signatures = load_signatures(training_set, self._config.data_paths)
            if signatures and is_redacted(signatures["train"]):
                del compared[training_set.key]  # It is not recorded, so a later check may use the full signatures.
                warn_for_all(
                    f"{weights_name} stores only checksums of the training set {training_set.content}. No validation "
                    "image is identical to one of its images; to also check for resized or re-encoded copies, give "
                    "that prepared data as --lineage.data_paths '[DIR]'"
                )
        self._accepted_keys.update(each.key for each in lineage)
        return tuple(
            replace(each, disjoint_from=(*each.disjoint_from, self._validation_content))
            if each.key in compared
            else each
            for each in lineage
        )

    def report_exemptions(self, lineage: Lineage) -> None:
        """Print a note if a run of release 0.7 or earlier is scored although an ancestor's data is unknown."""
        if any(each.content is None and self._is_disjoint(each) for each in lineage):
            processes.say(
                "note: an earlier release did not record the training data of an ancestor of these weights, so overlap "
                f"with the validation images of {self._dataset.folder} cannot be checked"
            )

    @cached_property
    def _queries(self) -> QueryImages:
        return QueryImages.from_validation_split(self._dataset)

    @property
    def _split_id(self) -> str:
        return f"val-{self._validation_content}"  # The prefix keeps YAML from reading a digest as a number.

    def _is_disjoint(self, training_set: TrainingSet) -> bool:
        """Decide by digests alone. Preparation has separated the two splits of one dataset."""
        return training_set.content == self._dataset.manifest.splits["train"].content or self._validation_content in (
            training_set.validation_content,
            *training_set.disjoint_from,
        )

    def _describe_overlap(self, mask: np.ndarray, weights_name: str) -> str:
        example = self._dataset.split("val")[int(mask.argmax())].name
        paths_flag = ", the same --lineage.data_paths" if self._config.data_paths else ""
        remedy = self._remedy or (
            f"Prepare the source again with --held_out_from {weights_name}{paths_flag} and another --out, which keeps "
            "those images out of the validation split, and give that --data.path to a new run or for scoring"
        )
        return (
            f"{weights_name} or one of its ancestors was trained on {mask.sum():,} of the {len(mask):,} validation "
            f"images of {self._dataset.folder}, such as {example}. {remedy}"
        )

    def _describe_unverifiable(self, training_set: TrainingSet, weights_name: str) -> str:
        subject = f"cannot rule out overlap between the validation images of {self._dataset.folder} and the training "
        if training_set.content is None:
            return f"{subject}data of {weights_name} or an ancestor, which an earlier release did not record"
        if load_signatures(training_set, self._config.data_paths) is None:
            cause = "the weights store no image signatures of it"
        else:
            cause = f"{self._dataset.folder} has no image signatures (rerunning its tools/prepare.py command adds them)"
        searched = ", ".join(filter(None, [*self._config.data_paths, training_set.data_path])) or "any known path"
        return (
            f"{subject}set {training_set.content} of {weights_name}: {cause}, and its shards are not at {searched} "
            "with the same resolution and autoencoder"
        )


def fill_unrecorded(lineage: Lineage, config: LineageConfig) -> Lineage:
    """Replace an unrecorded training set with the datasets in `config.data_paths` that `lineage` does not list."""
    recorded = tuple(each for each in lineage if each.content is not None)
    if recorded == lineage:
        return lineage
    stated: Lineage = ()
    for dataset in map(Dataset, map(Path, config.data_paths)):
        dataset.require_training_images()
        if all(each.content != dataset.manifest.splits["train"].content for each in recorded):
            stated = add_dataset(stated, dataset)
    return (*stated, *recorded) if stated else lineage
