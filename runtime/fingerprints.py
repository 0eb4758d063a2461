"""Fingerprints of frozen networks. Stored results carry them, so that a stale result is noticed."""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from icfg.runtime.files import digest
from icfg.runtime.plugin_code import code_digest
from icfg.runtime.sections import settings_that_count

if TYPE_CHECKING:  # Pretrained weights are found without torch.
    from torch import Tensor

VALUES_READ = 256  # Only this many values from the start of each tensor are hashed.


def tensors_fingerprint(tensors: Iterable[tuple[str, "Tensor"]]) -> str:
    """Return a short hash of named tensors, which must come in the order of their names."""
    total = hashlib.sha256()
    for name, tensor in tensors:
        total.update(name.encode() + tensor.flatten()[:VALUES_READ].float().cpu().numpy().tobytes())
    return total.hexdigest()[:16]


def weights_fingerprint(network: object) -> str:
    """Tell a module's weights from any others. A plain function has no weights."""
    tensors = network.state_dict() if hasattr(network, "state_dict") else {}
    return tensors_fingerprint(sorted(tensors.items()))


def network_fingerprint(entry: object, network: object) -> str:
    """Return a digest of an entry's settings and code, and of the weights and code of the network that it loaded."""
    weights = getattr(network, "fingerprint", None) or weights_fingerprint(network)
    return digest([settings_that_count(entry), weights, code_digest(entry), code_digest(network)])
