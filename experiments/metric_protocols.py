"""The part of a stored protocol that affects one metric, with its extractor from the registry of metrics.

Two scores of a metric compare if this part and `get_sampling_protocol` are equal, whatever other metrics they have.
"""

from icfg.evaluation.metrics import METRICS
from icfg.runtime.nested import Settings
from icfg.storage.protocols import METRIC_CODE_PREFIX, list_extractor_keys, select_metric_protocol


def get_metric_protocol(protocol: Settings, name: str) -> Settings:
    """Return the part of `protocol` that affects only the metric `name`: its settings, code, extractor and reference.

    If the metric's extractor is unknown, as for an unloaded plugin that shares one, the result includes all extractors.
    """
    extractor_keys = list_extractor_keys(protocol)
    own_key = name if name in extractor_keys else getattr(METRICS.entries.get(name), "extractor_key", None)
    if own_key in extractor_keys or (own_key and METRIC_CODE_PREFIX + name not in protocol.get("definitions", {})):
        extractor_keys = {own_key}
    return select_metric_protocol(protocol, name, extractor_keys)
