"""Only scores under a run's own protocol decide its best checkpoint."""

import json
import math
import shutil

import pytest
import torch
from jobs import command, rows, smoke, steps

from icfg.evaluation.reference import Reference
from icfg.runtime.errors import UserError
from icfg.runtime.nested import merged
from icfg.storage.run import Run
from icfg.storage.scores import deciding_scores, rank_checkpoints, record_protocol
from icfg.storage.steps import resolve_step
from icfg.training.loop import Trainer

OTHER_PROTOCOLS = {
    "extractor": {"references": {"pixels": {"extractor weights": "other"}}},
    "extractor mode": {"references": {"pixels": {"extractor": "other"}}},
    "reference": {"references": {"pixels": {"images": "other"}}},
    "data": {"prompts": "other"},
    "precision": {"sampler": {"precision": "fp16"}},
    "solver": {"sampler": {"solver": "ddim"}},
    "decoder": {"encoders": {"autoencoder": "other"}},
    "clip": {"clip_score": "other"},
    "samples": {"samples": 1000},
    "seed": {"seed": 1},
    "guidance": {"guidance": {"w": 9.0}},
    "weights": {"weights": "model"},
    "plugin setting": {"fd_pixels": {"size": 3}},
    "plugin code": {"definitions": {"evaluation fd_pixels": "other"}},
    "unknown key": {"future": 1},
}


@pytest.fixture
def run(trained, tmp_path):
    return Run(shutil.copytree(trained, tmp_path / "run"))


@pytest.fixture
def make_rows(trained):
    template = rows(trained / "evaluations.jsonl")[0]

    def make(values_by_step, **overrides):
        protocol = merged(template["protocol"], overrides)
        return [template | {"step": step, "fd_pixels": x, "protocol": protocol} for step, x in values_by_step.items()]

    return make


def write_scores(run, scores):
    run.evaluations.path.write_text("".join(json.dumps(row) + "\n" for row in scores))


def edit_config(run, overrides):
    run.write_config(merged(run.stored_settings(), overrides))


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("name", OTHER_PROTOCOLS)
def test_other_protocol_never_decides(run, make_rows, name, is_recorded):
    own = make_rows({10: 1.0, 20: 2.0})
    other = make_rows({5: 0.4, 10: 0.3, 15: 0.2, 20: 0.1}, **OTHER_PROTOCOLS[name])
    if not is_recorded:
        run.protocols.path.unlink()
    write_scores(run, other + own if is_recorded else own + other)
    assert deciding_scores(run, run.stored_settings()) == own
    assert resolve_step(run, "best", None)[0] == 10


@pytest.mark.parametrize("name", ["extractor", "reference", "data", "decoder", "samples"])
def test_unrecorded_protocol_without_trainer_scores(run, make_rows, name):
    run.protocols.path.unlink()
    edit_config(run, {"evaluation": {"every": 0}})
    own = make_rows({10: 1.0})
    write_scores(run, make_rows({10: 0.2, 20: 0.1}, **OTHER_PROTOCOLS[name]) + own)
    assert deciding_scores(run, run.stored_settings()) == own


def test_unrecorded_protocol_with_other_fid_mode(run, make_rows):
    run.protocols.path.unlink()
    clean, own = (
        make_rows({10: 1.0, 20: 2.0}, references={"inception": {"extractor": f"inception-{mode}"}})
        for mode in ("clean", "legacy_pytorch")
    )
    write_scores(run, clean + own)
    assert deciding_scores(run, run.stored_settings()) == own


def test_unrecorded_protocol_with_imported_reference(run, make_rows, tmp_path):
    run.protocols.path.unlink()
    scores = []
    for index in range(2):
        reference = Reference({"mean": torch.full([2], index)}, {"extractor": "inception-legacy_pytorch"}, None)
        reference.write(tmp_path / f"{index}.safetensors")
        scores.append(make_rows({10: 1.0}, references={"inception": reference.identity}))
    write_scores(run, scores[0] + scores[1])
    edit_config(run, {"evaluation": {"every": 0, "reference": str(tmp_path / "1.safetensors")}})
    assert deciding_scores(run, run.stored_settings()) == scores[1]


@pytest.mark.parametrize("period", [0, 10])
def test_auto_precision_on_another_device(run, make_rows, period):
    own, other = make_rows({10: 1.0}), make_rows({10: 0.2, 20: 0.1}, sampler={"precision": "fp16"})
    if not period:
        run.protocols.path.unlink()
        edit_config(run, {"evaluation": {"every": 0}})
    run.evaluations.path.unlink()
    for scores in (own, other):
        record_protocol(run, run.stored_settings(), scores[0]["protocol"])
        run.evaluations.append(*scores)
    assert deciding_scores(run, run.stored_settings()) == own


def test_recorded_override_is_not_inferred_as_own(run, make_rows):
    run.protocols.path.unlink()
    run.evaluations.path.unlink()
    edit_config(run, {"evaluation": {"every": 0}})
    own, overrides = make_rows({10: 1.0}), {"sampler": {"precision": "fp16"}}
    other = make_rows({10: 0.2, 20: 0.1}, **overrides)
    for scores, settings in ((other, merged(run.stored_settings(), overrides)), (own, run.stored_settings())):
        record_protocol(run, settings, scores[0]["protocol"])
        run.evaluations.append(*scores)
    assert deciding_scores(run, run.stored_settings()) == own


def test_without_own_scores(run, make_rows, capsys):
    quick, thorough = make_rows({10: 0.2, 20: 0.1}, samples=4), make_rows({10: 3.0, 20: 4.0}, samples=99)
    write_scores(run, quick + make_rows({20: 0.01}, samples=44))  # The last row is a final score.
    assert deciding_scores(run, run.stored_settings()) == quick
    assert resolve_step(run, "best", None)[0] == 20 and "no score under its own settings" in capsys.readouterr().err
    command("status", run.folder)
    assert "at step 20 (other protocol)" in capsys.readouterr().out
    write_scores(run, quick + thorough)
    with pytest.raises(UserError, match=r"2 other protocols \(samples: 4 → 99\)"):
        resolve_step(run, "best", None)[0]


def test_invalid_rows_and_ties(run, make_rows):
    for values_by_step, expected in [
        ({10: math.nan, 20: 2.0}, 20),
        ({10: -math.inf, 20: 2.0}, 20),
        ({10: 1.0, 20: 2.0, 30: 0.5}, 10),  # A rewind has discarded step 30.
        ({20: 1.0, 10: 1.0}, 10),
    ]:
        write_scores(run, make_rows(values_by_step))
        assert resolve_step(run, "best", None)[0] == expected


def test_save_discards_row_from_before_rewind(run, make_rows, monkeypatch):
    def append_stale_row(trainer, *_, original=Trainer.loop):
        run.evaluations.append(*make_rows({21: 0.0}))
        original(trainer, lambda: False)

    monkeypatch.setattr(Trainer, "loop", append_stale_row)
    command("train", "--resume", run.folder, "--train.steps", 21)
    (row,) = (row for row in run.evaluations.read() if row["step"] == 21)
    assert row["fd_pixels"] > 0


def test_resume_with_changed_settings(data, tmp_path, capsys):
    run = Run(tmp_path)

    def resume(last_step, *flags):
        command("train", "--resume", tmp_path, "--train.steps", last_step, *flags)
        return deciding_scores(run, run.stored_settings())

    command(*smoke(tmp_path, data, "--train.steps", 2, "--evaluation.every", 1, "--train.keep", 1))
    write_scores(run, [row | {"fd_pixels": 0.0} for row in run.evaluations.read() if row["step"] == 2])
    scores = resume(4, "--evaluation.metrics", "[fd_pixels,accuracy]")
    assert scores[-1]["step"] == 4 and resolve_step(run, "best", None)[0] == 2
    assert "scored, is 2: fd_pixels 0 " in capsys.readouterr().out.split("step       4")[-1]
    scores = resume(5, "--evaluation.metrics", "[accuracy,fd_pixels]", "--evaluation.seed", 1)
    assert {(row["protocol"]["metrics"][0], row["protocol"]["seed"]) for row in scores} == {("accuracy", 1)}
    assert resolve_step(run, "best", None)[0] == max(scores, key=lambda row: row["accuracy"])["step"] in steps(tmp_path)


def test_imported_final_score_is_not_best(trained, data, tmp_path, capsys):
    command("convert", "import", trained, "--config", "smoke", "--out", tmp_path / "run")
    flags = ["--data.path", data, "--evaluation.samples", 4, "--evaluation.final_samples", 8]
    command("evaluate", tmp_path / "run", *flags)
    run = Run(tmp_path / "run")
    assert [row["protocol"]["samples"] for row in deciding_scores(run, run.stored_settings())] == [4]
    command("status", run.folder)
    assert capsys.readouterr().out.endswith("on 8 samples\n")


def test_watcher_adopts_precision_of_trainer(run, make_rows):
    (own,) = make_rows({10: 100.0}, sampler={"precision": "fp16"})  # The trainer ran on a GPU.
    write_scores(run, [own])
    record_protocol(run, run.stored_settings(), own["protocol"], is_trainer=True)
    command("evaluate", run.folder)
    assert [row["protocol"] for row in run.evaluations.read()] == [own["protocol"]] * 2
    assert resolve_step(run, "best", None)[0] == 20
    command("evaluate", run.folder, "--sampler.precision", "fp32", "--step", 10)
    assert run.evaluations.read()[-1]["protocol"]["sampler"]["precision"] == "fp32"


@pytest.mark.parametrize(("other", "is_own"), [(None, True), ("extractor", False), ("extractor mode", False)])
def test_watcher_with_extractor_at_another_path(run, make_rows, other, is_own):
    run.protocols.path.unlink()
    run.evaluations.path.unlink()
    edit_config(run, {"evaluation": {"every": 0}})
    scores = make_rows({10: 1.0}, **OTHER_PROTOCOLS.get(other, {}))
    record_protocol(run, merged(run.stored_settings(), {"evaluation": {"dinov2": "/copy"}}), scores[0]["protocol"])
    write_scores(run, scores)
    assert rank_checkpoints(run, run.stored_settings()).is_own_protocol == is_own


def test_unrecorded_protocol_with_reference_images(run, make_rows, tmp_path):
    run.protocols.path.unlink()
    own = make_rows({10: 1.0}, **OTHER_PROTOCOLS["reference"])
    write_scores(run, make_rows({10: 0.2, 20: 0.1}) + own)
    edit_config(run, {"evaluation": {"every": 0, "reference": str(tmp_path)}})
    assert deciding_scores(run, run.stored_settings()) == own
