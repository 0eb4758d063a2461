"""Pruning keeps the best weights, and every scored post-hoc EMA of a remaining checkpoint, bit for bit."""

import random
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from jobs import rows

from icfg.runtime.errors import UserError
from icfg.runtime.nested import merged
from icfg.storage.checkpoint import write_checkpoint
from icfg.storage.locate import load_weights, read_weights, weights_checksum
from icfg.storage.posthoc_ema import pin_weights
from icfg.storage.run import Run
from icfg.storage.scores import record_protocol
from icfg.storage.steps import select_weights
from icfg.training.pruning import prune

OWN_WEIGHTS, OTHER_WEIGHTS = "ema-0.07", "ema-0.12"


class SyntheticRun:
    """A run of random tensors, which remembers the weights behind each score."""

    def __init__(self, trained, directory, keep, period):
        source, self.run = Run(trained), Run(directory)
        overrides = {
            "train": {"keep": keep, "save_every": 1, "steps": 1000},
            "evaluation": {"weights": OWN_WEIGHTS, "every": period},
        }
        self.settings = merged(source.stored_settings(), overrides)
        metadata = source.checkpoint(20).metadata
        self.metadata = replace(metadata, recipe=merged(metadata.recipe, {"ema": {"widths": [0.05, 0.1]}}))
        self.protocol = rows(source.evaluations.path)[0]["protocol"]
        self.scored_tensors, self.own_scores, self.step = {}, {}, 0
        with self.run.writing():
            self.run.write_config(self.settings)
        record_protocol(self.run, self.settings, self.protocol | {"weights": OWN_WEIGHTS}, is_trainer=True)

    def save(self):
        self.step += 1
        first, second, ema = torch.randn(3, 8, generator=torch.Generator().manual_seed(self.step)).double()
        tensors = {"ema": {"w": ema}, "power_averages": {"0.05/w": first.clone(), "0.1/w": second.clone()}}
        write_checkpoint(self.run.checkpoint_folder(self.step), replace(self.metadata, step=self.step), tensors)
        self.run.note_saved(self.step)

    def start_score(self, step, weights, value, is_pinned=True):
        """Load the weights as a scoring job does. Closing the result appends the row and releases the checkpoint."""
        checkpoint, exit_stack = self.run.checkpoint(step), ExitStack()
        exit_stack.enter_context(checkpoint.reading())
        row = {"step": step, "fd_pixels": value, "protocol": self.protocol | {"weights": weights}}
        row |= {"too_few_samples": [], **(pin_weights(self.run, checkpoint, weights) if is_pinned else {})}
        tensor = read_weights(checkpoint, weights)["w"]
        self.scored_tensors[step, weights] = tensor, weights_checksum(checkpoint, weights)
        exit_stack.callback(self.run.evaluations.append, row)
        if weights == OWN_WEIGHTS:
            exit_stack.callback(self.own_scores.__setitem__, step, value)
        return exit_stack

    def prune(self):
        prune(self.run, self.settings)

    def load_best(self):
        return load_weights(*select_weights(self.run.folder, "best", None))

    def assert_scored_weights_are_unchanged(self):
        for (step, weights), (expected, expected_checksum) in self.scored_tensors.items():
            if step in self.run.steps():
                loaded = load_weights(self.run.checkpoint_folder(step), weights)
                assert loaded.tensors["w"].equal(expected) and loaded.checksum == expected_checksum
        if self.own_scores:
            best_step, loaded = min(self.own_scores, key=self.own_scores.get), self.load_best()
            assert (loaded.checkpoint.metadata.step, loaded.which) == (best_step, OWN_WEIGHTS)
            assert loaded.tensors["w"].equal(self.scored_tensors[best_step, OWN_WEIGHTS][0])


@pytest.mark.parametrize("seed", range(10))
def test_random_schedule(trained, tmp_path, seed):
    generator, keep = random.Random(seed), 1 + seed % 3
    synthetic, pending_scores = SyntheticRun(trained, tmp_path, keep, period=generator.choice([0, 2, 3])), []
    synthetic.save()
    for action in generator.choices(["save", "start", "finish", "prune"], [3, 4, 3, 2], k=50):
        if action == "save":
            synthetic.save()
        elif action == "start":
            key = generator.choice(synthetic.run.steps()), generator.choice([OWN_WEIGHTS, OWN_WEIGHTS, OTHER_WEIGHTS])
            if key not in synthetic.scored_tensors:
                pending_scores.append(synthetic.start_score(*key, generator.random()))
        elif action == "finish" and pending_scores:
            pending_scores.pop(generator.randrange(len(pending_scores))).close()
        elif action == "prune":
            synthetic.prune()
            synthetic.assert_scored_weights_are_unchanged()
    for pending_score in pending_scores:
        pending_score.close()
    for step in set(synthetic.run.steps()) - synthetic.own_scores.keys():
        synthetic.start_score(step, OWN_WEIGHTS, generator.random()).close()
    synthetic.prune()
    synthetic.assert_scored_weights_are_unchanged()
    assert len(synthetic.run.steps()) <= keep + 2 < synthetic.step  # The best of each of two protocols stays too.


@pytest.fixture
def synthetic(trained, tmp_path):
    synthetic = SyntheticRun(trained, tmp_path, keep=1, period=100)
    for _ in range(5):
        synthetic.save()
    return synthetic


def test_unpinned_score_with_all_sources_survives_pruning(synthetic):
    synthetic.start_score(3, OWN_WEIGHTS, 1.0, is_pinned=False).close()
    synthetic.assert_scored_weights_are_unchanged()
    synthetic.prune()
    assert synthetic.run.steps() == [3, 5]
    synthetic.assert_scored_weights_are_unchanged()


def test_unpinned_score_with_deleted_source_is_refused(synthetic, capsys):
    synthetic.start_score(3, OWN_WEIGHTS, 1.0, is_pinned=False).close()
    shutil.rmtree(synthetic.run.checkpoint_folder(1))
    for _ in range(2):  # Pruning pins the remaining sources, which must not validate the score.
        with pytest.raises(UserError, match="may not be reproducible"):
            synthetic.load_best()
        select_weights(synthetic.run.folder, 3, OWN_WEIGHTS)
        assert "may differ from those that were scored" in capsys.readouterr().err
        synthetic.prune()


def test_deleted_source_of_pinned_weights_is_refused(synthetic):
    synthetic.start_score(3, OWN_WEIGHTS, 1.0).close()
    shutil.rmtree(synthetic.run.checkpoint_folder(1))
    with pytest.raises(UserError, match="missing, such as step 1;"):
        synthetic.load_best()
    (synthetic.run.checkpoint_folder(3) / f"{OWN_WEIGHTS}.json").unlink()
    with pytest.raises(UserError, match="may not be reproducible"):
        synthetic.load_best()


def test_failed_store_keeps_only_the_sources(synthetic, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    synthetic.start_score(3, OWN_WEIGHTS, 1.0).close()
    monkeypatch.setattr("icfg.storage.posthoc_ema.write_checkpoint", raise_disk_full)
    synthetic.prune()
    assert synthetic.run.steps() == [1, 2, 3, 5]
    synthetic.assert_scored_weights_are_unchanged()
