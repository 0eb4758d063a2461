"""Checks that an autoencoder has the encoder of another one, so that only their decoders differ."""

from typing import TYPE_CHECKING, NamedTuple

from icfg.runtime.errors import UserError, require

if TYPE_CHECKING:  # Metadata loads without torch.
    from icfg.models.autoencoder import Autoencoder


class AutoencoderIdentity(NamedTuple):
    """An autoencoder as a manifest or a checkpoint records it."""

    name: str
    fingerprint: str  # Of all its weights.
    encoder_fingerprint: str = ""  # Empty in manifests, and in checkpoints of format version 2 or earlier.

    def load_encoder_fingerprint(self) -> str:
        """Return the encoder's fingerprint. If it was not recorded, load the autoencoder to compute it."""
        from icfg.models.autoencoder import load_autoencoder

        if self.encoder_fingerprint:
            return self.encoder_fingerprint
        autoencoder = load_autoencoder(self.name)
        require(
            autoencoder.fingerprint == self.fingerprint,
            f"{self.name} has changed: expected fingerprint {self.fingerprint}, got {autoencoder.fingerprint}",
        )
        return autoencoder.encoder_fingerprint


def require_same_encoder(actual: "Autoencoder", expected: AutoencoderIdentity, message: str) -> None:
    """Raise a `UserError` that starts with `message`, unless `actual` has the encoder weights of `expected`."""
    if actual.fingerprint == expected.fingerprint:
        return
    try:
        expected_fingerprint = expected.load_encoder_fingerprint()
    except UserError as error:
        raise UserError(
            f"{message}. If only the decoders differ, the original autoencoder is needed to compare the encoders: "
            f"{error}"
        ) from None
    require(
        actual.encoder_fingerprint == expected_fingerprint,
        f"{message}. Only the decoder may differ: expected the encoder of {expected.name} (fingerprint "
        f"{expected_fingerprint}), got fingerprint {actual.encoder_fingerprint}",
    )
