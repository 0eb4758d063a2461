import shutil

import pytest
import torch
import torch.nn.functional as F
from jobs import checkpoint, command, rows, smoke, tensor_bytes
from safetensors.torch import load_file

from icfg.experiments.operations import feature_operations, step_operations
from icfg.models.dinov2 import Dinov2Network
from icfg.models.registry import InputShapes
from icfg.runtime.errors import UserError
from icfg.training.config_files import load_config
from icfg.training.loss_terms import LossInputs
from icfg.training.repa import RepaLoss, Teacher
from icfg.training.repa_config import Dinov2Feature, RepaConfig

QUIET = ("--evaluation.every", 0, "--train.preview_every", 0, "--train.validate_every", 0)
REPA = ("--loss.terms", "[denoising,repa]", "--loss.repa.projector_width", 16)


@pytest.fixture(scope="module")
def taught(dinov2, data, tmp_path_factory):
    """A data set with the teacher's tokens, and the flags that train on it."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("taught") / "data")
    flags = ["--data.features", "[dinov2]", "--data.dinov2.model", dinov2, "--data.dinov2.grid", 4]
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", folder, *flags)
    return folder, *flags, *QUIET


def test_the_teacher_has_a_token_for_each_patch_in_row_order(dinov2):
    images = torch.zeros(2, 3, 56, 56, dtype=torch.uint8)
    images[1, :, 14:28, 42:56] = 255  # This is the patch in row 1 and column 3.
    dark, marked = Dinov2Feature(dinov2, grid=4).load()(images)
    assert dark.shape == (16, 12) and (dark - marked).norm(dim=1).argmax() == 1 * 4 + 3


def test_the_projection_keeps_cosines(monkeypatch):
    random = torch.Generator().manual_seed(0)
    tokens = torch.randn(1, 200, 768, generator=random) + torch.randn(768, generator=random)

    def narrow(self, source, grid, timm_positions):
        torch.nn.Module.__init__(self)
        self.fingerprint, self.network = "", torch.nn.ModuleDict({"norm": torch.nn.LayerNorm(768)})

    monkeypatch.setattr(Dinov2Network, "__init__", narrow)
    monkeypatch.setattr(Teacher, "preprocess_images", lambda self, images: images)
    monkeypatch.setattr(Dinov2Network, "extract_patch_tokens", lambda self, pixels: tokens)
    full, (stored,) = F.normalize(tokens[0], dim=1), Dinov2Feature().load()(tokens)
    assert stored.shape == (200, 192)
    assert (stored @ stored.T - full @ full.T).square().mean().sqrt() < 192**-0.5


def test_the_loss_is_the_weighted_cosine_distance_at_the_middle_block():
    term = RepaLoss(RepaConfig(weight=0.5, last_step=7), 2, 2)
    term.projector = torch.nn.Identity()
    middle, teacher = torch.tensor([[[3.0, 4.0], [0.0, -2.0]]]), torch.tensor([[[1.0, 0.0], [0.0, 1.0]]]).half()
    inputs = LossInputs(*[None] * len(LossInputs._fields))
    inputs = inputs._replace(hidden_states=[None, None, middle, None, None], features={"dinov2": teacher})
    losses = [float(term(inputs._replace(step=torch.tensor(step)))["loss"]) for step in (7, 8)]
    assert losses == pytest.approx([0.5 * (1 - (0.6 - 1) / 2), 0])


def test_repa_learns_stops_and_resumes_exactly_and_sampling_does_without_it(taught, trained, tmp_path):
    command(*smoke(tmp_path, *taught, *REPA, "--loss.repa.last_step", 15))
    log = rows(tmp_path / "metrics.jsonl")
    assert log[2]["repa_cosine"] > log[0]["repa_cosine"] and log[2]["loss_repa"] > 0 == log[3]["loss_repa"]
    unbroken = tensor_bytes(tmp_path, 20)
    shutil.rmtree(checkpoint(tmp_path, 20))
    command("train", "--resume", tmp_path)
    assert tensor_bytes(tmp_path, 20) == unbroken != tensor_bytes(trained, 20)
    ours, plain = (load_file(checkpoint(run, 20) / "ema.safetensors") for run in (tmp_path, trained))
    assert ours.keys() == plain.keys()


def test_a_branch_may_drop_or_add_the_term(taught, trained, tmp_path):
    stopped, dropped, added = (tmp_path / name for name in ("stopped", "dropped", "added"))
    command(*smoke(stopped, *taught, *REPA, "--loss.repa.last_step", 10))
    without = ["--loss.terms", "[denoising]", "--data.features", "[]"]
    command("train", "--branch_from", checkpoint(stopped, 10), "--run_dir", dropped, *without)
    a, b = (load_file(checkpoint(run, 20) / "model.safetensors") for run in (stopped, dropped))
    torch.testing.assert_close(a, b, atol=1e-5, rtol=0)
    command("train", "--branch_from", trained, "--run_dir", added, "--data.path", *taught, *REPA, "--train.steps", 25)
    assert rows(added / "metrics.jsonl")[-1]["loss_repa"] > 0


def test_a_grid_that_does_not_fit_the_patches_is_refused(taught, tmp_path):
    with pytest.raises(UserError, match=r"64 patches.*prepare it with another grid"):
        command(*smoke(tmp_path, *taught, *REPA, "--model.patch_size", 2))


def test_on_coco_repa_adds_under_15_percent_and_20_gigabytes():
    config = load_config("coco256_fast")
    feature, shapes = config.data.entries("features")["dinov2"], InputShapes(text_tokens=config.model.text_tokens)
    shape = (feature.grid**2, feature.channels)
    with_repa, without = (
        step_operations(config.model, loss, config.optimizer, 256, shapes, {"dinov2": shape})
        for loss in (config.loss, load_config("coco256_icfg").loss)
    )
    assert 1 < with_repa / without < 1.15
    assert 82_783 * 2 * shape[0] * shape[1] * 2 < 20e9  # This counts each image and its mirror image, in fp16.


def test_a_study_counts_the_teacher_once_for_each_image(taught, dinov2, tmp_path):
    variants = "{plain: {data: {features: []}}, taught: null}"
    settings = f"{{data: {{features: [dinov2], dinov2: {{model: {dinov2}, grid: 4}}}}}}"
    (tmp_path / "plan.yaml").write_text(
        f"{{config: smoke, seeds: [0], score: last, settings: {settings}, variants: {variants}}}"
    )
    command("study", tmp_path / "plan.yaml", "--out", tmp_path, "--data.path", taught[0], "--train.steps", 2)
    plain, with_teacher = (1e12 * row["TFLOP"] for row in rows(tmp_path / "study.jsonl"))
    tokens, width = 17, 12
    by_hand = 2 * (16 * 588 * width + tokens * 12 * width**2 + 2 * tokens**2 * width + 16 * width**2)
    assert feature_operations(Dinov2Feature(dinov2, grid=4), 16) == by_hand
    assert with_teacher - plain == pytest.approx(64 * feature_operations(Dinov2Feature(dinov2, grid=4), 16))
