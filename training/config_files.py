"""Loading configs from YAML files, shipped or the user's own. Only the check of a replaced VAE imports torch."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jsonargparse

from icfg.models.config import PIXELS
from icfg.models.latent_normalization import (
    STABLE_DIFFUSION_LATENT_SCALE,
    UVIT_LATENT_SCALE,
    read_latent_normalization,
)
from icfg.models.registry import BACKBONES, CLIP_MODELS
from icfg.runtime import texts
from icfg.runtime.errors import UserError, require, warn_for_all
from icfg.runtime.flags import Flag, add_flags, flags_of, with_full_paths
from icfg.runtime.nested import Settings, flattened, merged
from icfg.runtime.paths import expand
from icfg.runtime.sections import (
    Section,
    registries_of,
    require_registered,
    require_used,
    stored_form,
    unused_settings,
    updated,
)
from icfg.runtime.yaml_files import read_yaml
from icfg.storage.guidance_migration import migrate_guidance
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.repa_config import get_trained_preprocessing

SHIPPED = Path(__file__).parent.parent / "configs"
SECTIONS: dict[str, Any] = {
    field.name: field.type for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)
}
MAX_EXTENDS = 20


class Layer(NamedTuple):
    """The settings that one file gives. Later layers win over earlier ones."""

    origin: str
    settings: Settings

    @property
    def is_shipped(self) -> bool:
        return Path(self.origin).resolve().parent == SHIPPED.resolve()


def load_config(
    names: str | Path | Sequence[str | Path | Layer], changes: Settings | None = None, *, for_training: bool = True
) -> Config:
    """Load one config file or several, of which the later ones win. `changes` win over all, as flags do.

    A config `for_training` may name only registered entries, and takes from its data's manifest what that knows.
    """
    changes = stored_form(changes or {})
    layers = []
    for name in [names] if isinstance(names, str | Path) else names:
        layers += [name] if isinstance(name, Layer) else _read_layers(find_config(name), "run_dir" in changes)
    settings = merged_configs(*(layer.settings for layer in layers), changes)
    if for_training:
        run = Run(Path(settings.get("run_dir", Config.run_dir)))
        if run.steps():  # A run that has begun keeps its teacher, whatever the default is now.
            settings = merged(get_trained_preprocessing(run.stored_settings()), settings)
        settings = _with_manifest(settings, changes)
    config = updated(Config(), settings)
    if for_training:
        require_registered(*vars(config).values())
        if "v" not in settings.get("guidance", {}):
            config = updated(config, {"guidance": {"v": _read_stored_v(Run(Path(config.run_dir)))}})
        if _inherits_unsuitable_scale([*layers, Layer("flags", changes)], config):
            config = updated(config, {"encoders": {"latent_scale": None}})
    _check_unused(layers, changes, config)
    return config


def written_by_user(names: Sequence[str | Path]) -> Settings:
    """Return the settings that the user's own files among these configs give, and that no shipped file replaces."""
    layers = [layer for name in names for layer in _read_layers(find_config(name), run_dir_given=True)]
    own: Settings = {}
    for layer in layers:
        if not layer.is_shipped:
            own = merged(own, layer.settings)
            continue
        for section in SECTIONS.keys() & own.keys() & layer.settings.keys():
            own[section] = {key: value for key, value in own[section].items() if key not in layer.settings[section]}
    return own


def load_run_config(run: Run, changes: Settings | None = None) -> Config:
    """Load a run's stored settings, even without the plugins that it was trained with."""
    return load_config(run.config, changes, for_training=False)


def default_settings() -> Settings:
    return stored_form(Config())


def find_config(name: str | Path, kind: str = "") -> Path:
    """Return the file `name`, or else the shipped one that it names, in configs/ or in its folder `kind`."""
    path = name if isinstance(name, Path) else expand(name, "the config")
    folder = SHIPPED / kind
    if not path.is_file() and path.name and path.parent in (Path(), Path("configs", kind)):
        path = folder / f"{path.name.removesuffix('.yaml')}.yaml"
    shipped = ", ".join(sorted(file.stem for file in folder.glob("*.yaml")))
    require(path.is_file(), f"there is no file {name}; the shipped ones are {shipped}")
    return path


def _read_layers(path: Path, run_dir_given: bool, extenders: tuple[Path, ...] = ()) -> list[Layer]:
    """Read a file, after the files that it extends."""
    require(path.resolve() not in extenders, f"{path} extends itself")
    require(len(extenders) <= MAX_EXTENDS, f"{path} is at the end of more than {MAX_EXTENDS} levels of extends")
    written = read_settings(texts.decode(path.read_bytes(), path), path)
    layers = []
    if "extends" in written:
        base = _find_base(written.pop("extends"), path)
        layers = _read_layers(base, run_dir_given, (*extenders, path.resolve()))
    settings = parse_settings(written, path)
    if path.name == Run(path.parent).config.name and _is_run(path.parent):
        settings = migrate_guidance(settings, Run(path.parent))
        settings = merged(get_trained_preprocessing(settings), settings)
    if not run_dir_given:
        settings |= _own_run_dir(path, settings)
    return [*layers, Layer(str(path), settings)]


def _find_base(name: object, extender: Path) -> Path:
    """Look for the file that `extends` names: beside the extending file first, and then as --config would."""
    require(isinstance(name, str), f"{extender}: extends takes the name of one config or file")
    try:
        beside = extender.parent / expand(str(name), "extends")
        for path in (beside, Path(f"{beside}.yaml")):
            if path.is_file() and not path.samefile(extender):
                return path
        return find_config(str(name))
    except UserError as error:
        raise UserError(f"{extender}: extends: {error}") from None


def _own_run_dir(path: Path, settings: Settings) -> dict[str, str]:
    """A run is its folder. Its config.yaml, and a copy of that beside it, name the run wherever it now lies."""
    if path.is_symlink() and not _is_run(path.parent):
        path = path.resolve()
    run, named = Run(path.absolute().parent), settings.get("run_dir")
    if not _is_run(run.folder):
        return {}
    if path.name == run.config.name or (named and named == run.stored_setting("run_dir")):
        return {"run_dir": str(run.folder)}
    require(
        not (named and _is_run(Path(named))) or run.folder.samefile(named),
        f"{path} lies in one run, but its run_dir is another, {named}; say which you mean with --run_dir",
    )
    return {}


def _is_run(folder: Path) -> bool:
    # The config is looked for first, so that another program's run.json is not taken for a damaged one of ours.
    return Run(folder).config.exists() and Run(folder).exists()


def _with_manifest(settings: Settings, changes: Settings) -> Settings:
    """Take the resolution from the prepared data, and the encoders too where the config names none."""
    from icfg.datasets.manifest import Dataset  # It imports NumPy, which --help does without.

    given = updated(Config(), settings)
    if given.data.path is None or given.model.backbone not in BACKBONES.entries:
        return settings
    if given.model.backbone_config.own_autoencoder():  # A pretrained backbone decides these, and the data must fit it.
        return settings
    try:
        manifest = Dataset(Path(given.data.path)).manifest
    except (UserError, OSError):  # Training names the fault, with its remedy.
        return settings

    settings = merged({"encoders": _usable_encoders(manifest.encoders)}, settings)
    if "resolution" in changes.get("data", {}):  # One that was asked for by name is checked, and not replaced.
        return settings
    if settings["data"].get("resolution", manifest.resolution) != manifest.resolution:
        warn_for_all(
            f"{given.data.path} was prepared at resolution {manifest.resolution}, which is taken in place of the "
            f"config's {given.data.resolution}"
        )
    return merged(settings, {"data": {"resolution": manifest.resolution}})


def _read_stored_v(run: Run) -> float | None:
    """Return the `guidance.v` that a started run has stated, so that it keeps its scoring protocol, or else None."""
    settings = migrate_guidance(run.stored_settings(), run) if run.steps() else {}
    return settings.get("guidance", {}).get("v")


def _inherits_unsuitable_scale(layers: list[Layer], config: Config) -> bool:
    """Return whether the scale is a shipped config's, for an autoencoder that was replaced by one with another scale.

    The shipped scale is for Stable Diffusion's encoder, so it still applies to a local copy of that VAE. Any VAE that
    was saved without a scale has the same `scaling_factor` as such a copy, so there the prepared latents decide.
    """
    stating_layers = [layer for layer in layers if "latent_scale" in layer.settings.get("encoders", {})]
    if not stating_layers or not stating_layers[-1].is_shipped:
        return False
    if config.encoders.autoencoder == stating_layers[-1].settings["encoders"].get("autoencoder"):
        return False
    normalization = read_latent_normalization(config.encoders.autoencoder)
    if normalization.scale not in (UVIT_LATENT_SCALE, STABLE_DIFFUSION_LATENT_SCALE):
        return True
    if config.data.path is None:
        return False
    from icfg.datasets.manifest import Dataset
    from icfg.training.latent_scale import MAX_STD, MIN_STD, measure_latent_std  # It imports torch.

    try:
        dataset = Dataset(Path(config.data.path))
        std = measure_latent_std(dataset, dataclasses.replace(normalization, scale=UVIT_LATENT_SCALE))
    except (UserError, OSError, ValueError, RuntimeError):  # Training names the fault in the data, with its remedy.
        return False
    return not MIN_STD <= std <= MAX_STD


def _usable_encoders(names: dict[str, str]) -> Settings:
    """Return those of a manifest's encoders that can stand in for what the config leaves out."""
    return {role: name for role, name in names.items() if not name.startswith("/") or Path(name).is_dir()}


def _check_unused(layers: list[Layer], changes: Settings, config: Config) -> None:
    """Refuse a change, and warn of a file's setting, that belongs to an entry which is not chosen.

    A default value passes. So does a file's setting if a later layer has replaced its entry.
    """
    defaults = [(flag.name, stored_form(flag.default)) for flag in config_flags()]

    def unused(settings: Settings) -> dict[str, Any]:
        found = unused_settings(settings, config).items()
        return {name: value for name, value in found if (name, stored_form(value)) not in defaults}

    require_used(unused(changes), config)
    so_far: Settings = {}
    for layer in layers:
        so_far = merged_configs(so_far, layer.settings)
        for name in unused(layer.settings):
            section, key, *_ = name.split(".")
            chosen_then = SECTIONS[section].choices_in(so_far[section])
            had_its_entry = any(key in chosen.option_names() or not chosen.entry_class for chosen in chosen_then)
            if not had_its_entry:
                warn_for_all(f"{layer.origin}: {name} has no effect, because it belongs to a part that is not chosen")


def read_settings(text: str, origin: object) -> Settings:
    """Read YAML that should hold settings, without checking their names."""
    try:
        checked = read_yaml(text)
        require(isinstance(checked, dict), "it holds no settings of the form `name: value`")
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    # Read it again with the loader of the flags, for which 1e-3 is a number and a date is text. That loader returns
    # a string for a file with one blank setting, such as `seed:`. The first reading is kept for such a file.
    written = jsonargparse.get_loader("yaml")(text)
    return written if isinstance(written, dict) else checked


def parse_settings(written: Any, origin: object) -> Settings:
    """Check settings by name and type, as flags are, and make their paths absolute."""
    flags = config_flags()
    try:
        require(isinstance(written, dict), "it holds no settings of the form `name: value`")
        _require_values(written, flags)
        known, unchecked = _split_off_unregistered(written)
        parsed = _parser(flags).parse_object(known, defaults=False).as_dict()
        return merged(unchecked, resolved(parsed))
    except (UserError, jsonargparse.ArgumentError) as error:
        raise UserError(f"{origin}: {error}") from None


def resolved(settings: Settings) -> Settings:
    """Make the paths of parsed settings absolute. `strict` and `newton` replace the `v` that would be inherited."""
    guidance = settings.get("guidance", {})
    if guidance.get("strict") or guidance.get("newton"):
        settings = merged({"guidance": {"v": 0.0}}, settings)
    reserved_names = {PIXELS, *CLIP_MODELS.entries}
    return with_full_paths(settings, config_flags(), reserved_names)


def merged_configs(*layers: Settings) -> Settings:
    """Merge whole or partial configs, of which the later ones win."""
    result: Settings = {}
    for layer in layers:
        overlaid = {
            name: section.overlay(result.get(name, {}), layer[name])
            for name, section in SECTIONS.items()
            if issubclass(section, Section) and isinstance(layer.get(name), dict)
        }
        result = merged(result, layer) | overlaid
    return result


def config_flags() -> tuple[Flag, ...]:
    """Return every setting of the config, with those of the entries that are registered by now."""
    sections = [section for section in SECTIONS.values() if issubclass(section, Section)]
    return _flags(tuple((each.name, each.entry_class) for section in sections for each in section.possible_choices()))


@functools.cache
def _flags(registered: object) -> tuple[Flag, ...]:
    """`registered` is only the cache's key, so that a new plugin brings new flags."""
    return tuple(flags_of(Config))


@functools.cache
def _parser(flags: tuple[Flag, ...]) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    add_flags(parser, flags)
    return parser


def _split_off_unregistered(written: Settings) -> tuple[Settings, Settings]:
    """Split off the entries' settings in each section that names an unregistered entry. They cannot be checked."""
    known, unchecked = dict(written), {}
    for name, section in SECTIONS.items():
        values = written.get(name, {})
        chosen = []
        for key, registry in registries_of(section).items():
            value = values.get(key) or []
            chosen += [(registry, str(entry)) for entry in (value if isinstance(value, list) else [value])]
        if all(entry in registry.entries for registry, entry in chosen):
            continue
        own = {field.name for field in dataclasses.fields(section)}
        known[name] = {key: value for key, value in values.items() if key in own}
        unchecked[name] = {key: value for key, value in values.items() if key not in own}
    return known, unchecked


def _require_values(written: Settings, flags: Sequence[Flag]) -> None:
    """Refuse what the parser would take in silence: a blank value, and a dotted name that its section replaces."""
    for key, value in written.items():
        section, dot, _ = str(key).partition(".")
        require(not (dot and section in written), f"{key} must go inside the section {section}, which is given too")
        require(key not in SECTIONS or isinstance(value, dict), f"{key} must hold indented lines of `name: value`")
    blank = {name for name, value in flattened(written).items() if value is None}
    for name in blank:
        matching = [flag for flag in flags if flag.name == name]
        require(not matching or any(flag.has_type(type(None)) for flag in matching), f"{name} needs a value")
