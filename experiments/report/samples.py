"""Put one preview of each group side by side, and say what the previews have in common."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from icfg.experiments.report import previews
from icfg.experiments.report.blocks import Block, Gallery, Heading
from icfg.experiments.report.paper import without_paths
from icfg.experiments.report.runs import Entry, Group
from icfg.experiments.report.settings import differing, in_brief
from icfg.runtime.errors import UserError
from icfg.runtime.nested import Settings, flattened, merged
from icfg.runtime.sections import stored_form
from icfg.storage.history_file import read_history
from icfg.storage.protocol_settings import add_checkpoint_settings


def sample_section(groups: Sequence[Group]) -> Iterator[Block]:
    """Yield a preview of each group that has any. Of its seeds, the first that has come furthest stands for it."""
    files = {entry: previews.find(entry) for group in groups for entry in group.entries}
    furthest = (max(group.entries, key=lambda entry: max(files[entry], default=-1)) for group in groups)
    available = {entry: set(files[entry]) for entry in furthest if files[entry]}
    if not available:
        return

    max_bytes = int(previews.MAX_BYTES * previews.OPENING_SHARE) // len(available)
    steps = _comparable_steps(available)
    settings = {entry: _settings_at(entry, step) for entry, step in steps.items()}
    sampling = {entry: _sampling(entry, steps[entry], settings[entry]) for entry in steps}
    unlike = differing(list(sampling.values()))
    images = {}
    for entry, step in steps.items():
        caption = "; ".join(filter(None, (f"{entry.name}, step {step:,}", in_brief(sampling[entry], unlike))))
        if image := previews.embedded(files[entry][step], caption, max_bytes):
            images[entry] = image
    if not images:
        return

    notes = []
    if len(images) > 1:
        notes.append(_what_is_shared({entry: settings[entry] for entry in images}))
    if len({steps[entry] for entry in images}) > 1:
        notes.append("The runs have no preview step in common, so the steps differ.")
    if missing := [group.name for group in groups if not images.keys() & group.entries]:
        notes.append(f"These have no preview: {', '.join(missing)}.")
    yield from (Heading("Samples", html_only=True), Gallery("", list(images.values()), " ".join(notes)))


def _comparable_steps(available: Mapping[Entry, set[int]]) -> dict[Entry, int]:
    """Choose the last step that all runs have. Without one, choose the steps nearest the end of the shortest run."""
    target = max(set.intersection(*available.values()), default=min(map(max, available.values())))
    return {entry: min(steps, key=lambda step: (abs(step - target), step)) for entry, steps in available.items()}


def _settings_at(entry: Entry, step: int) -> Settings:
    """Return the settings under which the run reached a step. A resumed run may have changed its guidance since."""
    current = stored_form(entry.config)
    try:
        starts = read_history(entry.run)
    except (OSError, UserError):
        return current
    earlier = [start["settings"] for start in starts if start["step"] < step]
    return add_checkpoint_settings(merged(current, earlier[-1]), entry.run) if earlier else current


def _sampling(entry: Entry, step: int, settings: Settings) -> dict[str, Any]:
    """Return how a preview was sampled, by dotted name."""
    sections = without_paths({section: settings[section] for section in ("guidance", "sampler")})
    return flattened(sections) | {"weights": entry.config.ema.preferred(step)}


def _what_is_shared(settings: Mapping[Entry, Settings]) -> str:
    """Say whether the previews share their prompts and their noise.

    The prompts follow from the validation split and evaluation.seed. The noise of an image follows from its place in
    the grid and from the shape of the latents. The run's own seed decides neither.
    """
    splits = {entry.trained_on.get("val") for entry in settings}
    if None in splits:
        return "A run has no checkpoint that records its data, so the prompts and the noise may differ."
    same_prompts = len(splits) == 1 and len({own["evaluation"]["seed"] for own in settings.values()}) == 1
    latents = {(e.metadata.fingerprints.get("autoencoder"), e.metadata.resolution) for e in settings if e.metadata}
    if len(latents) > 1:
        prompts = "the same prompts" if same_prompts else "prompts from other data or another evaluation.seed"
        return f"The grids have {prompts}. Their latents differ, so their noise does not compare."
    if same_prompts:
        return "Images at the same place in the grids have the same prompt and the same initial noise."
    return "The grids have the same initial noise, but their prompts come from other data or another evaluation.seed."
