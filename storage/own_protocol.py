"""Determines a run's own protocol: the one protocol that its settings resolve to. Nothing here imports torch.

A protocol holds fingerprints of extractors, references and plugin code, and the precision that `auto` resolved to.
None of these can be computed from the settings without loading the networks. So each job that scores a run records its
settings with the resulting protocol in protocols.jsonl. For scores that predate that file, the protocol is inferred.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from safetensors import SafetensorError, safe_open

from icfg.runtime.errors import DamagedError
from icfg.runtime.files import digest
from icfg.runtime.nested import Settings
from icfg.storage.history_file import read_history
from icfg.storage.protocols import has_scoring_settings, list_extractor_keys, matches_settings, select_scoring_settings
from icfg.storage.records import Row
from icfg.storage.run import Run


def find_own_protocol(run: Run, settings: Settings, entries: list[Row], scores: list[Row]) -> Row | None:
    """Return the protocol of `settings`, from `add_checkpoint_settings`, or None if no job has used them.

    `entries` and `scores` are the rows of protocols.jsonl and evaluations.jsonl. The trainer's latest protocol takes
    precedence. Among other jobs the first one does, so a job on another device cannot replace the protocol.
    """
    own_entries = [
        entry
        for entry in entries
        if has_scoring_settings(settings, entry["settings"]) and matches_settings(entry["protocol"], settings)
    ]
    if trainer_entries := [entry for entry in own_entries if entry["is_trainer"]]:
        return trainer_entries[-1]["protocol"]
    recorded = [entry["protocol"] for entry in entries]
    unrecorded = _list_distinct_protocols(row for row in scores if row["protocol"] not in recorded)
    candidates = [protocol for protocol in unrecorded if matches_settings(protocol, settings)]
    inferred = _infer_protocol(run, settings, candidates, scores) if candidates else None
    if own_entries or inferred:
        return inferred or own_entries[0]["protocol"]
    return next((entry["protocol"] for entry in entries if _has_relocated_extractors(entry, run, settings)), None)


def _has_relocated_extractors(entry: Row, run: Run, settings: Settings) -> bool:
    """Return whether an entry of protocols.jsonl differs from `settings` only in the paths of its extractors.

    The run's statistics files hold the fingerprints of its extractors. An extractor without one cannot be verified.
    """
    protocol = entry["protocol"]
    unverifiable = {name: entry["settings"].get(name) for name in ("sampler.precision", "evaluation.reference")}
    return (
        matches_settings(protocol, settings)
        and has_scoring_settings(settings, unverifiable)
        and list_extractor_keys(protocol) - {"clip_score"} == protocol["references"].keys()
        and _has_own_references(protocol, run, settings, must_exist=True)
    )


def _list_distinct_protocols(rows: Iterable[Row]) -> list[Row]:
    return list({digest(row["protocol"]): row["protocol"] for row in rows}.values())


def _infer_protocol(run: Run, settings: Settings, candidates: list[Row], scores: list[Row]) -> Row | None:
    """Choose among `candidates`, which are in order of first use, by the trainer's scores and the run's references."""
    trainer_rows = _list_trainer_scores(run, settings, [row for row in scores if row["protocol"] in candidates])
    # The newest row has the lowest priority: after a kill, any job may have been the first to score that step.
    trainer_protocols = _list_distinct_protocols([*reversed(trainer_rows[:-1]), *trainer_rows[-1:]])
    if len(trainer_protocols) == 1:
        return trainer_protocols[0]
    return next(
        (protocol for protocol in trainer_protocols or candidates if _has_own_references(protocol, run, settings)), None
    )


def _list_trainer_scores(run: Run, settings: Settings, scores: list[Row]) -> list[Row]:
    """Return the first row of each step that the trainer scored under `settings`, right after saving it."""
    period = settings.get("evaluation", {}).get("every")
    if not period or "prompts" not in settings:  # An imported run has no trainer.
        return []
    start_step = 0
    with suppress(DamagedError):
        history = read_history(run)
        for entry, next_entry in pairwise(history):
            has_same_period = entry["settings"].get("evaluation", {}).get("every") == period
            if not (has_same_period and has_scoring_settings(settings, select_scoring_settings(entry["settings"]))):
                start_step = next_entry["step"]
    first_rows = {row["step"]: row for row in reversed(scores)}
    return [first_rows[step] for step in sorted(first_rows) if step > start_step and step % period == 0]


def _has_own_references(protocol: Row, run: Run, settings: Settings, must_exist: bool = False) -> bool:
    """Return whether the references of `protocol` are the statistics files that `settings` name.

    Unless `must_exist` is set, a file that is missing or unreadable counts as a match.
    """
    statistics_directory = run.data_folder(settings.get("data", {}).get("path")) / "statistics"
    reference = settings.get("evaluation", {}).get("reference")
    has_reference_images = bool(reference) and not is_statistics_path(Path(reference))
    for key, identity in protocol.get("references", {}).items():
        is_validation_split = identity.get("images") == protocol.get("prompts")
        if has_reference_images:  # Their statistics are only in a cache.
            if is_validation_split or must_exist:
                return False
            continue
        is_imported = bool(reference) and key == "inception"
        if not (is_imported or is_validation_split):
            return False
        path = Path(reference) if is_imported else statistics_directory / f"{identity['extractor']}.safetensors"
        try:
            with safe_open(path, "np") as file:
                header = json.loads(file.metadata()["icfg"])
            is_match = ({"images": header["checksum"][:16]} | header["origin"]).items() <= identity.items()
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            is_match = not must_exist
        if not is_match:
            return False
    return True


def is_statistics_path(reference: Path) -> bool:
    """Return whether `evaluation.reference` names imported statistics, and not a directory or .npz file of images."""
    return reference.suffix == ".safetensors" or (reference.is_file() and reference.suffix.lower() != ".npz")
