"""A study's YAML file, read into the configs of its runs."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from icfg.experiments.plans import read_plan, settings_of
from icfg.runtime.errors import require
from icfg.runtime.nested import Settings, flattened, merged
from icfg.runtime.sections import require_registered, require_used, stored_form, updated
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.config_files import Layer, load_config
from icfg.training.repa_config import get_trained_preprocessing


@dataclass(frozen=True)
class Study:
    """The runs of a study, and the ways in which each is sampled."""

    runs: list[tuple[str, Config]]  # Each with its variant's name, in the order of the seeds.
    samplings: dict[str, dict[str, Settings]]  # By variant and name, changes to the guidance, sampler and weights.
    scores_only_last: bool
    flags: Settings  # The settings that the command gave for all runs.


def load_study(name: str, out: Path, changes: dict[str, Any]) -> Study:
    path, plan = read_plan(
        name,
        "studies",
        required={"config": str, "seeds": list, "variants": dict},
        optional={"settings": dict, "samplings": dict, "score": str},
    )
    require(len({*map(str, plan["seeds"])}) == len(plan["seeds"]), f"{path}: a seed is given twice")
    require(plan["score"] in ("", "all", "last"), f"{path}: score must be all or last")
    for key in (*plan["variants"], *plan["samplings"]):
        require(re.fullmatch(r"\w[\w.+-]*", str(key)), f"{path}: {key!r} is no name of letters, digits and _.+-")

    # A study's tables do not use a final score, so only the plan or a flag can request one.
    defaults = Layer(str(path), {"evaluation": {"final_samples": None}})
    shared = [plan["config"], defaults, Layer(str(path), settings_of(plan["settings"], str(path)))]
    variants = {
        str(key): [*shared, Layer(f"{path}, {key}", settings_of(entry, f"{path}, {key}"))]
        for key, entry in plan["variants"].items()
    }
    started_runs = {
        variant: run
        for variant in variants
        for seed in reversed(plan["seeds"])
        if (run := Run(out / variant / f"seed{seed}")).steps()
    }
    # This is what each variant would resolve to in an empty directory, with the current defaults.
    planned = {
        variant: load_config(layers, merged(changes, {"run_dir": str(out / variant)}))
        for variant, layers in (variants.items() if started_runs else ())
    }
    runs = []
    for seed in plan["seeds"]:
        for variant, layers in variants.items():
            location = settings_of({"seed": seed, "run_dir": str(out / variant / f"seed{seed}")}, str(path))
            runs.append((variant, _load_seed_config(variant, layers, merged(changes, location), planned, started_runs)))

    samplings: dict[str, dict[str, Settings]] = {variant: {} for variant in variants}
    for key, entry in (plan["samplings"] or {"default": None}).items():
        for variant, settings in _read_sampling(entry, list(variants), f"{path}, {key}").items():
            samplings[variant][str(key)] = settings
    for variant, config in runs:  # Bad values are refused now, and not after the training.
        require(config.branch_from is None, f"{path}: a study counts its costs from step 0, so leave out branch_from")
        require(samplings[variant], f"{path}: no sampling names the variant {variant}")
        for settings in samplings[variant].values():
            sampled = updated(config, settings)
            require_registered(sampled.sampler)
            require_used(settings, sampled)
            sampled.require_averages()
            _require_earlier_checkpoint(sampled, path)
    return Study(runs, samplings, plan["score"] == "last", changes)


def _load_seed_config(
    variant: str, layers: list[str | Layer], changes: Settings, planned: dict[str, Config], started_runs: dict[str, Run]
) -> Config:
    """Load one seed's config, with the REPA teacher and the latent scale that the study's earlier runs resolved.

    The first started run of the variant takes precedence. A new variant takes each value from a started variant whose
    `planned` config agrees with its own in that setting, so it never inherits what another variant states.
    """
    teacher: Settings = {}
    latent_scale = None
    for other, run in sorted(started_runs.items(), key=lambda item: item[0] == variant):
        own_config, other_config = planned[variant], planned[other]
        own_teachers, other_teachers, trained_teachers = (
            get_trained_preprocessing(settings).get("data", {})
            for settings in (stored_form(own_config), stored_form(other_config), run.stored_settings())
        )
        for name in own_teachers.keys() & trained_teachers.keys():
            if own_teachers[name] == other_teachers.get(name):
                teacher[name] = trained_teachers[name]
        if _get_scale_inputs(own_config) == _get_scale_inputs(other_config):
            latent_scale = run.stored_setting("encoders", "latent_scale")
    config = load_config([Layer("the study's earlier runs", {"data": teacher} if teacher else {}), *layers], changes)
    if config.encoders.latent_scale is None:
        return updated(config, {"encoders": {"latent_scale": latent_scale}})
    return config


def _get_scale_inputs(config: Config) -> tuple[object, ...]:
    """Return the settings from which training resolves `encoders.latent_scale`."""
    encoders = config.encoders
    return encoders.latent_scale, encoders.autoencoder, config.init_from, config.model.backbone_config.own_autoencoder()


def _require_earlier_checkpoint(config: Config, path: Path) -> None:
    if step := config.guidance.earlier_step:
        periods = config.train.save_every, config.evaluation.every
        require(
            step < config.train.steps and any(period and step % period == 0 for period in periods),
            f"{path}: guidance.earlier_step must be a multiple of train.save_every below train.steps, not {step}",
        )


def _read_sampling(entry: Any, variants: list[str], origin: str) -> dict[str, Settings]:
    """Return a sampling's settings by variant. It holds either settings for all, or `variants` with each one's own."""
    by_variant = dict.fromkeys(variants, entry)
    if isinstance(entry, dict) and "variants" in entry:
        given = entry["variants"]
        require(len(entry) == 1 and isinstance(given, dict), f"{origin}: variants must stand alone, and hold names")
        by_variant = {str(variant): settings for variant, settings in given.items()}
    parsed = {}
    for variant, written in by_variant.items():
        require(variant in variants, f"{origin}: there is no variant {variant}")
        parsed[variant] = settings_of(written, origin)
        require(
            all(
                name.startswith(("guidance.", "sampler.")) or name == "evaluation.weights"
                for name in flattened(parsed[variant])
            ),
            f"{origin}: only guidance and sampler may be set, and evaluation.weights",
        )
    return parsed
