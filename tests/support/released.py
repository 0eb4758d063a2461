"""Rewrites runs and exports as version 0.7 stored them, for tests of the migrations."""

import yaml

from icfg.runtime.files import Format
from icfg.storage import history_file, metadata


def downgrade_guidance(settings, v):
    del settings["guidance"]["earlier_weights"]
    if settings["guidance"]["v"] is None:
        settings["guidance"]["v"] = v


def downgrade_checkpoint(directory, v=-0.25):
    content = metadata.FORMAT.read(directory / "config.json")
    for key in ("latent_mean", "latent_std", "encoder_fingerprint", "default_v"):
        del content[key]
    del content["training_sets"]
    for path in directory.glob("training-set-*.npz"):
        path.unlink()
    downgrade_guidance(content, v)
    Format("icfg-checkpoint", 2).write(directory / "config.json", content)


def downgrade_run(run, v=-0.25):
    """`v` is the number that version 0.7 stored for an unstated guidance.v."""
    for directory in run.glob("checkpoints/step-*"):
        downgrade_checkpoint(directory, v)
    config = yaml.safe_load((run / "config.yaml").read_text())
    downgrade_guidance(config, v)
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    history = history_file.FORMAT.read(run / "history.json")
    for entry in history["entries"]:
        downgrade_guidance(entry["settings"], v)
    history_file.FORMAT.write(run / "history.json", history)
