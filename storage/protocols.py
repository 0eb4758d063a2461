"""Compares scoring protocols with each other and with a run's settings. Nothing here reads a file or needs a plugin."""

from collections.abc import Set

from icfg.diffusion import Guidance, SamplerConfig
from icfg.runtime.nested import Settings, differences, flattened, merged
from icfg.runtime.sections import stored_form
from icfg.storage.records import Row

# Settings of `evaluation` that select the checkpoints and metrics to score, and do not change the value of a score.
_SCHEDULE_SETTINGS = ("every", "batch_size", "final_samples", "metrics")
# A protocol's `definitions` hold extractors by key, and plugin code by "SECTION NAME".
METRIC_CODE_PREFIX = "evaluation "


def get_sampling_defaults() -> Settings:
    """Return the values of the guidance and sampler settings that a stored protocol or config predates."""
    return {"guidance": stored_form(Guidance()), "sampler": stored_form(SamplerConfig())}


def get_sampling_protocol(protocol: Row) -> Row:
    """Return the part of `protocol` that affects every metric. It includes any key that no metric is known to own."""
    metric_keys = ("metrics", "references", "clip_score", "definitions", *protocol["metrics"])
    shared = {key: value for key, value in protocol.items() if key not in metric_keys}
    solver_code = {
        key: value
        for key, value in protocol.get("definitions", {}).items()
        if " " in key and not key.startswith(METRIC_CODE_PREFIX)
    }
    return shared | {"definitions": solver_code}


def list_extractor_keys(protocol: Row) -> set[str]:
    """Return the keys of the extractors that `protocol` identifies by a reference or a fingerprint."""
    keys = {*protocol.get("references", {}), *(key for key in protocol.get("definitions", {}) if " " not in key)}
    return keys | {"clip_score"} if protocol.get("clip_score") else keys


def select_metric_protocol(protocol: Row, name: str, extractor_keys: Set[str]) -> Row:
    """Return the part of `protocol` with the settings and code of the metric `name`, and with `extractor_keys`."""
    definition_keys = {*extractor_keys, METRIC_CODE_PREFIX + name}
    return {
        "references": {key: value for key, value in protocol.get("references", {}).items() if key in extractor_keys},
        "definitions": {key: value for key, value in protocol.get("definitions", {}).items() if key in definition_keys},
        **{key: protocol[key] for key in (name, *extractor_keys & {"clip_score"}) if protocol.get(key) is not None},
    }


def list_protocol_differences(expected: Row, actual: Row) -> list[str]:
    """Return the differences that make the first metrics of two protocols incomparable.

    Without the metric's plugin its extractor is unknown, so every extractor that both protocols use counts.
    """
    if expected == actual:
        return []
    expected_keys, actual_keys = list_extractor_keys(expected), list_extractor_keys(actual)
    has_same_metrics = set(expected["metrics"]) == set(actual["metrics"])
    extractor_keys = expected_keys | actual_keys if has_same_metrics else expected_keys & actual_keys

    def select_first_metric(protocol: Row) -> Row:
        name = protocol["metrics"][0]
        metric_protocol = select_metric_protocol(protocol, name, extractor_keys)
        return merged({"metrics": name}, get_sampling_protocol(protocol), metric_protocol)

    return differences(select_first_metric(expected), select_first_metric(actual))


def matches_settings(protocol: Row, settings: Settings) -> bool:
    """Return whether `protocol` has every value that `settings`, from `add_checkpoint_settings`, determine.

    This is necessary for the run's own protocol, but not sufficient: a protocol identifies extractors, references and
    plugin code by content, and holds the precision that `auto` resolved to.
    """
    if "evaluation" not in settings:  # config.yaml is unreadable.
        return True
    evaluation = settings["evaluation"]
    if evaluation.get("metrics", protocol["metrics"])[:1] != protocol["metrics"][:1]:
        return False
    sampling = merged(get_sampling_defaults(), {name: settings.get(name, {}) for name in ("guidance", "sampler")})
    expected = flattened(evaluation | sampling)
    expected.pop("metrics", None)
    if expected["sampler.precision"] == "auto":
        del expected["sampler.precision"]
    if "fid_mode" in expected:
        expected["references.inception.extractor"] = f"inception-{expected['fid_mode']}"
    if "fingerprints" in settings:
        expected["encoders.autoencoder"] = settings["fingerprints"]["autoencoder"]
    if "prompts" in settings:
        expected["prompts"] = settings["prompts"]
    actual = flattened(protocol)
    return all(expected[name] == actual[name] for name in expected.keys() & actual.keys())


def select_scoring_settings(settings: Settings) -> Settings:
    """Return, by dotted name, the settings that a protocol may hold only in resolved form."""
    evaluation = {key: value for key, value in settings.get("evaluation", {}).items() if key not in _SCHEDULE_SETTINGS}
    sampler = {key: value for key, value in settings.get("sampler", {}).items() if key == "precision"}
    return flattened({"evaluation": evaluation, "sampler": sampler})


def has_scoring_settings(settings: Settings, scoring_settings: Settings) -> bool:
    """Return whether `settings` agree with a stored result of `select_scoring_settings` on all names of both."""
    actual = select_scoring_settings(settings)
    return all(actual[name] == scoring_settings[name] for name in actual.keys() & scoring_settings.keys())
