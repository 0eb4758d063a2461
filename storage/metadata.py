"""What a checkpoint says of itself besides its tensors, and the migration of earlier versions of that."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from icfg.diffusion import POLICIES, Guidance, SamplerConfig
from icfg.models.config import EncodersConfig
from icfg.models.decoder_exchange import AutoencoderIdentity
from icfg.models.latent_normalization import LatentNormalization
from icfg.models.stable_diffusion_config import PUBLISHED_DEFAULT_V
from icfg.runtime.errors import require, warn_for_all
from icfg.runtime.files import Format
from icfg.runtime.nested import Settings, map_texts, merged
from icfg.runtime.plugin_code import code_digests
from icfg.runtime.sections import Section, stored_form, updated
from icfg.storage.model_config import ModelConfig
from icfg.storage.training_sets import TrainingSet
from icfg.storage.weight_names import validate_earlier_weights

if TYPE_CHECKING:  # Metadata loads without torch.
    from icfg.models.autoencoder import Autoencoder


@dataclass(frozen=True)
class CheckpointMetadata:
    """All that sampling and resuming need besides the tensors. It names plugins' entries, but holds no code."""

    step: int = 0
    model: ModelConfig = field(default_factory=ModelConfig)
    encoders: EncodersConfig = field(default_factory=EncodersConfig)
    fingerprints: dict[str, str] = field(default_factory=dict)  # Of the "autoencoder", and the text encoder as "clip".
    resolution: int = 256
    guidance: Guidance = field(default_factory=Guidance)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    latent_shift: float = 0.0  # Subtracted from the autoencoder's latents before they are scaled.
    latent_mean: tuple[float, ...] = ()  # Per channel, and subtracted too. Empty if the autoencoder has none.
    latent_std: tuple[float, ...] = ()  # Per channel. The centered latents are divided by it.
    encoder_fingerprint: str = ""  # Of the autoencoder's encoder alone. Empty before format version 3.
    default_v: float = 0.0  # The value of a null `guidance.v`, unless w is 0.
    preferred: str = "ema"  # The weights to sample from: "model" while the EMA is still largely its initial value.
    permanent: bool = True  # False if it was saved by the clock or on a signal, and not by step count.
    recipe: dict[str, Any] = field(default_factory=dict)  # The settings that a resumed run may not change.
    progress: dict[str, Any] = field(default_factory=dict)  # The counters and sums that a resumed run goes on from.
    plugin_code: dict[str, str] = field(default_factory=dict)  # The digests of the plugins that made the weights.
    initial_share: float = 0.0  # For an export of an early EMA, the share of it that is still its initial value.
    policy: str = ""  # The name of the training policy, for an export, which has no recipe.
    # Of these weights and all their ancestors. It is None before format version 3, so use `lineage.read_lineage`.
    training_sets: tuple[TrainingSet, ...] | None = None

    def __post_init__(self) -> None:
        validate_earlier_weights(self.guidance)

    @property
    def resolved_guidance(self) -> Guidance:
        """The guidance with a numeric `v`, as sampling applies it and as results record it."""
        return self.guidance.resolve(self.default_v)

    @property
    def latent_normalization(self) -> LatentNormalization:
        scale = self.encoders.latent_scale
        assert scale is not None, "encoders.latent_scale must be resolved before it is stored with weights"
        return LatentNormalization(scale, self.latent_shift, tuple(self.latent_mean), tuple(self.latent_std))

    @property
    def autoencoder_identity(self) -> AutoencoderIdentity:
        return AutoencoderIdentity(
            self.encoders.autoencoder, self.fingerprints["autoencoder"], self.encoder_fingerprint
        )

    def with_autoencoder(self, autoencoder: "Autoencoder") -> "CheckpointMetadata":
        """Return a copy that has the fingerprints of `autoencoder`."""
        fingerprints = self.fingerprints | {"autoencoder": autoencoder.fingerprint}
        return replace(self, fingerprints=fingerprints, encoder_fingerprint=autoencoder.encoder_fingerprint)

    @property
    def policy_name(self) -> str:
        return self.recipe.get("policy", {}).get("name", self.policy)

    def moved(self, places: Settings) -> "CheckpointMetadata":
        """Give the frozen networks other names, as in `{"encoders": {"clip": NAME}}`. Loading checks their weights."""
        for section, names in places.items():
            for key in names:
                known = key in stored_form(getattr(self, section))
                require(known, f"these weights have no {section}.{key}, so leave it out")
        moved = updated(self, places)
        if "model" in places and (autoencoder := moved.model.backbone_config.own_autoencoder()):
            return updated(self, merged({"encoders": {"autoencoder": autoencoder}}, places))
        return moved

    def renamed(self, rename: Callable[[str], str]) -> "CheckpointMetadata":
        """Apply `rename` to each text among the settings of the chosen parts, any of which may name a local path."""
        sections = stored_form({"model": self.model, "encoders": self.encoders, "sampler": self.sampler})
        return updated(self, map_texts(sections, rename))

    def warn_of_edited_plugins(self, *sections: Section) -> None:
        """Warn if a plugin that these sections choose has other code than when the checkpoint was saved."""
        self.require_own_plugins(*sections)
        for name, now in code_digests(*sections).items():
            if self.plugin_code.get(name, now) != now:
                warn_for_all(f"the plugin code of {name} has changed since step {self.step:,} was saved")

    def require_own_plugins(self, *sections: Section) -> None:
        """Refuse a built-in entry that only shares its name with the plugin that made the weights."""
        for chosen in (chosen for section in sections for chosen in section.choices()):
            name = f"{chosen.section} {chosen.name}"
            require(
                not (name in self.plugin_code and chosen.registry.is_replaceable(chosen.name)),
                f"these weights were trained with a plugin's {name}, and not the built-in one; give --plugins FILE.py",
            )

    def early_ema_share(self, which: str) -> float:
        """Return the share of the weights `which` that is the EMA's initial value, or 0 once that is negligible."""
        if which == "ema" and self.preferred == "model" and "ema" in self.recipe:
            return self.recipe["ema"]["rate"] ** self.step
        return self.initial_share


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 held the settings of both its backbones at once, and called a permanent checkpoint a milestone."""
    content["permanent"] = content.pop("milestone", True)
    model = content.get("recipe", {}).get("model")
    if model is not None:
        if model.pop("stable_diffusion", False):
            model["backbone"] = "stable_diffusion"
            unused = ["width", "depth", "heads", "patch_size", "mlp_ratio", "qk_norm", "init"]
        else:
            unused = ["lora_rank"]
        for key in unused:
            model.pop(key, None)
    return content


def get_policy_default_v(policy_name: str) -> float:
    """Return the policy's `default_v`, or 0 if no policy of that name is registered."""
    return getattr(POLICIES.entries.get(policy_name), "default_v", 0.0)


def could_be_default_v(v: float, default_v: float, is_branch: bool) -> bool:
    """Return whether version 0.7 could have stored a non-zero `v` unstated. A branch inherited any policy's default."""
    return v != 0 and (v == default_v or (is_branch and v in map(get_policy_default_v, POLICIES.entries)))


def _migrate_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had no `default_v`, and stored an unstated `guidance.v` as a number."""
    recipe, guidance = content.get("recipe", {}), content.get("guidance", {})
    is_published = content.get("step") == 0 and content.get("model", {}).get("stable_diffusion")
    policy_name = recipe.get("policy", {}).get("name", content.get("policy", ""))
    content["default_v"] = PUBLISHED_DEFAULT_V if is_published else get_policy_default_v(policy_name)
    if could_be_default_v(guidance.get("v", 0), content["default_v"], is_branch=bool(recipe.get("branch_from"))):
        guidance["v"] = None
    return content


FORMAT = Format("icfg-checkpoint", 3, migrations={1: _from_version_1, 2: _migrate_version_2})
