"""Sort the scores by protocol, since those of different protocols do not compare, and describe each protocol."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from icfg.diffusion import Guidance
from icfg.evaluation.metrics import CMMD_OFFICIAL, KEPT_FEATURES, METRICS, Kid, ManifoldMetric, MmdMetric
from icfg.experiments.metric_protocols import get_metric_protocol
from icfg.experiments.report import comparison, paper
from icfg.experiments.report.blocks import Block, Heading
from icfg.experiments.report.runs import Entry, Group
from icfg.experiments.report.settings import differing, in_brief
from icfg.runtime.files import digest
from icfg.runtime.nested import Settings, differences, flattened, merged
from icfg.runtime.sections import stored_form
from icfg.storage.protocols import get_sampling_protocol, list_protocol_differences
from icfg.storage.records import Row
from icfg.storage.scores import MetricInfo, metric_info

# These parts of a protocol are known only by their checksums.
_OPAQUE = {
    "prompts": "prompts",
    "encoders": "encoders",
    "clip_score": "CLIP model",
    "references": "references",
    "definitions": "definitions",
}


@dataclass(frozen=True)
class Protocol:
    """Scores of images that were generated in one way, with one definition of each metric.

    The runs need not have the same metrics, so `scores` is keyed by metric. `candidates` holds, by run and step, the
    rows among which a run's best is selected: its deciding scores if they contribute here. `groups` holds all groups of
    the report. `title` says in a few words what sets the protocol apart, and is empty if the report has no other.
    `checksum` is that of the first stored protocol that contributes.
    """

    number: int
    title: str
    checksum: str
    settings: dict[str, Any]
    groups: Sequence[Group]
    scores: dict[str, comparison.Scores]
    candidates: comparison.Scores

    @cached_property
    def metrics(self) -> dict[str, MetricInfo]:
        """The metrics, with FID first. The label of a metric says if it had too few samples."""
        metrics = {}
        for name in sorted(self.scores, key=lambda name: name != "fid"):
            rows = self.get_rows(name)
            info = metric_info(next((row for row in rows if "metric_info" in row), rows[0]), name)
            has_too_few = any(name in row["too_few_samples"] for row in rows)
            metrics[name] = info._replace(label=f"{info.label} (too few samples)") if has_too_few else info
        return metrics

    def get_rows(self, metric: str) -> list[Row]:
        return [row for by_step in self.scores[metric].values() for row in by_step.values()]

    @cached_property
    def departures(self) -> list[str]:
        """How the protocol and its runs with an FID differ from those of the paper."""
        return paper.departures(self.settings, self.scores["fid"])

    @cached_property
    def is_final_score(self) -> bool:
        """Whether each score is over its run's `evaluation.final_samples` images, at a step where the run ended."""
        return all(
            entry.config.evaluation.final_samples == self.settings["samples"] and rows.keys() <= entry.final_steps
            for entry, rows in self.candidates.items()
        )

    @property
    def in_brackets(self) -> str:
        """The end of a caption, which names the protocol if the report has several."""
        return f" (protocol {self.number})" if self.title else ""

    def published(self, metric: str) -> Mapping[str, Mapping[int, float]]:
        """Return the paper's results by step, if they may stand beside these scores."""
        return paper.TABLE_4 if metric == "fid" and metric in self.metrics and not self.departures else {}

    def file_name(self, content: str, metric: str = "") -> str:
        """Return the stem of a file.

        A later protocol is named by its checksum, because its number can change when a run gets more scores.
        """
        safe_metric = re.sub(r"\W", "_", metric)  # Without hyphens, it cannot be the name of another file.
        ending = f"protocol-{self.checksum[:6]}" if self.number > 1 else ""
        return "-".join(filter(None, (safe_metric, content.replace(" ", "-"), ending)))


@dataclass
class _MergedProtocol:
    """Collects the metrics of stored protocols that have equal `sampling`, and that do not contradict each other."""

    checksum: str
    sampling: Settings
    metric_protocols: dict[str, Settings] = field(default_factory=dict)

    def accepts_metric(self, name: str, metric_protocol: Settings) -> bool:
        if name in self.metric_protocols:
            return self.metric_protocols[name] == metric_protocol
        existing, added = flattened(merged(*self.metric_protocols.values())), flattened(metric_protocol)
        return all(existing[key] == added[key] for key in existing.keys() & added.keys())

    def get_settings(self) -> Settings:
        return merged(self.sampling, *self.metric_protocols.values(), {"metrics": list(self.metric_protocols)})


def read_protocols(groups: Sequence[Group]) -> list[Protocol]:
    """Return the protocols in the order of the runs, and for each run in the order in which it was scored."""
    stored: dict[str, Settings] = {}
    rows: dict[Entry, dict[str, dict[int, Row]]] = {}  # By run, checksum of the stored protocol, and step.
    for entry in (entry for group in groups for entry in group.entries):
        for row in entry.scores:
            stored[checksum := digest(row["protocol"])] = row["protocol"]
            rows.setdefault(entry, {}).setdefault(checksum, {})[row["step"]] = row

    merged_protocols, assignments = _merge_protocols(stored)
    settings = [protocol.get_settings() for protocol in merged_protocols]
    protocols = []
    for index, (protocol, title) in enumerate(zip(merged_protocols, _titles(settings), strict=True)):
        scores, candidates = _collect_scores(rows, stored, assignments[index])
        scores = {name: scores[name] for name in protocol.metric_protocols}
        protocols.append(Protocol(index + 1, title, protocol.checksum, settings[index], groups, scores, candidates))
    return protocols


def _merge_protocols(stored: Mapping[str, Settings]) -> tuple[list[_MergedProtocol], dict[int, dict[str, list[str]]]]:
    """Assign each metric of each stored protocol to the first merged protocol that accepts it.

    Also returns the assigned metrics, by the index of the merged protocol and the checksum of the stored one.
    """
    protocols: list[_MergedProtocol] = []
    assignments: dict[int, dict[str, list[str]]] = {}
    for checksum, protocol in stored.items():
        sampling = get_sampling_protocol(protocol)
        for name in protocol["metrics"]:
            metric_protocol = get_metric_protocol(protocol, name)
            is_accepted = [
                each.sampling == sampling and each.accepts_metric(name, metric_protocol) for each in protocols
            ]
            index = [*is_accepted, True].index(True)
            if index == len(protocols):
                protocols.append(_MergedProtocol(checksum, sampling))
            protocols[index].metric_protocols[name] = metric_protocol
            assignments.setdefault(index, {}).setdefault(checksum, []).append(name)
    return protocols, assignments


def _collect_scores(
    rows: Mapping[Entry, Mapping[str, dict[int, Row]]], stored: Mapping[str, Settings], metrics: Mapping[str, list[str]]
) -> tuple[dict[str, comparison.Scores], comparison.Scores]:
    """Return `Protocol.scores` and `Protocol.candidates`. `metrics` names those to take, by stored protocol."""
    scores: dict[str, dict[Entry, dict[int, Row]]] = {}
    candidates = {}
    for entry, by_checksum in rows.items():
        # The stored protocol with the most steps comes last, so it wins where a step was scored twice.
        checksums = sorted((key for key in by_checksum if key in metrics), key=lambda key: len(by_checksum[key]))
        if not checksums:
            continue
        deciding_rows = [(digest(row["protocol"]), row) for row in entry.deciding_rows]
        own_rows = [(key, row) for key in checksums for row in by_checksum[key].values()]
        for checksum, row in own_rows + deciding_rows:
            for name in metrics.get(checksum, ()):
                scores.setdefault(name, {}).setdefault(entry, {})[row["step"]] = row
        if any(checksum in metrics for checksum, _ in deciding_rows):
            candidates[entry] = {row["step"]: row for row in entry.deciding_rows}
        else:
            selected = [key for key in checksums if not list_protocol_differences(stored[checksums[-1]], stored[key])]
            candidates[entry] = {step: row for key in selected for step, row in by_checksum[key].items()}
    sorted_scores: dict[str, comparison.Scores] = {
        name: {entry: dict(sorted(by_step.items())) for entry, by_step in by_run.items()}
        for name, by_run in scores.items()
    }
    return sorted_scores, candidates


def protocol_section(protocols: Sequence[Protocol]) -> Iterator[Block]:
    """State each protocol in full, with the caveats of its scores."""
    for protocol in protocols:
        yield from (Heading(f"Protocol {protocol.number} and its caveats"), _describe(protocol.settings))
        if protocol.number > 1:
            changes = "; ".join(_changes(protocols[0].settings, protocol.settings))
            yield f"These do not compare with the scores under protocol 1. What differs: {changes}."
        yield from _caveats(protocol)


def _titles(protocols: Sequence[dict[str, Any]]) -> list[str]:
    """Give each later protocol its settings that differ from the first's, and the first its own values of those."""
    if len(protocols) < 2:
        return [""] * len(protocols)
    shown = [flattened(_readable(protocol) | {"metrics": None}) for protocol in protocols]
    titles = [in_brief(shown[0], differing(shown))]
    for protocol, own in zip(protocols[1:], shown[1:], strict=True):
        settings = in_brief(own, differing([shown[0], own]))
        others = _opaque_changes(protocols[0], protocol)
        if protocol["metrics"] != protocols[0]["metrics"]:
            others.insert(0, "metrics")
        titles.append("; ".join(filter(None, (settings, f"other {', '.join(others)}" if others else ""))))
    return [f"Protocol {number}: {title}" if title else f"Protocol {number}" for number, title in enumerate(titles, 1)]


def _readable(protocol: dict[str, Any]) -> dict[str, Any]:
    return paper.without_paths(protocol | dict.fromkeys(_OPAQUE))


def _opaque_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [words for key, words in _OPAQUE.items() if old.get(key) != new.get(key)]


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """List the settings that differ. What is known only by checksums is named without them."""
    opaque = [f"the {words}" for words in _opaque_changes(old, new)]
    return [*differences(_readable(old), _readable(new)), *opaque] or ["a local path"]


def _describe(protocol: dict[str, Any]) -> str:
    guidance, sampler, plain = protocol["guidance"], protocol["sampler"], stored_form(Guidance())
    unusual = (key for key, value in guidance.items() if key == "w" or differences(plain.get(key), value))
    references = "; ".join(
        f"{origin['extractor']} features of {format(origin['count'], ',') if origin['count'] else 'imported'} "
        f"images at {origin['resolution']} px"
        for origin in protocol["references"].values()
    )
    return (
        f"{protocol['samples']:,} samples from seed {protocol['seed']} and the prompts {protocol['prompts']}, with "
        f"{protocol['weights']} weights and guidance {', '.join(f'{key} = {guidance[key]}' for key in unusual)}, by "
        f"{sampler['steps']} steps of the {sampler['solver']} solver in {sampler['precision']}. "
        f"References: {references or 'none'}."
    )


def _caveats(protocol: Protocol) -> Iterator[str]:
    if "fid" not in protocol.metrics:
        yield "This protocol has no FID, and its scores do not compare with published FIDs."
    elif protocol.departures:
        departures = "; ".join(protocol.departures)
        yield f"The paper's Table 4 is left out, since these differ (the paper's → here): {departures}."
    else:
        yield (
            "The paper's rows are its Table 4. It states neither its protocol nor its recipe: both are inferred from "
            "the official U-ViT code, and these runs match that inference."
        )
    if any(name in row["too_few_samples"] for name in protocol.scores for row in protocol.get_rows(name)):
        yield "With too few samples, no more images than features, a distance is finite but much too high."
    if labels := _on_kept_features(protocol):
        yield f"These use only {KEPT_FEATURES:,} of the reference images, at even spacing: {', '.join(labels)}."
    names_by_step: dict[int, list[str]] = {}
    for entry, rows in protocol.candidates.items():
        early = [step for step in rows if entry.log and entry.config.ema.preferred(step) == "model"]
        if early and protocol.settings["weights"] == "ema":
            names_by_step.setdefault(max(early), []).append(entry.name)
    for step, names in names_by_step.items():
        yield (
            f"Up to step {step:,}, the EMA of {', '.join(names)} is still over 1% its initial value, so those "
            "scores understate what it had learnt."
        )


def _on_kept_features(protocol: Protocol) -> list[str]:
    """Return the labels of the metrics that compare with fewer real images than the protocol's references count."""
    labels = []
    for name, info in protocol.metrics.items():
        metric_class = METRICS.entries.get(name)
        if metric_class is None or not issubclass(metric_class, Kid | ManifoldMetric | MmdMetric):
            continue
        references = protocol.settings["references"]
        origin = references.get(name) or references.get(metric_class.extractor_key)
        if origin and (origin["count"] or 0) > KEPT_FEATURES and not origin["extractor"].startswith(CMMD_OFFICIAL):
            labels.append(info.label)
    return labels
