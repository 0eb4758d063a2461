"""A score that is taken after a resume, when later steps are already logged, reaches the trackers."""

import json
import struct

import pytest
from jobs import command, rows, smoke
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from icfg.evaluation.evaluator import Evaluator


def train_with_late_score(run, data, tracker, monkeypatch):
    """Score step 10 only after step 20 has been logged and scored. Return the scores by step."""

    def fail_at_step_10(evaluator, directory, *arguments, original=Evaluator.compute_scores):
        assert not directory.name.endswith("010"), "injected failure"
        return original(evaluator, directory, *arguments)

    arguments = smoke(run, data, "--train.trackers", f"[{tracker}]")
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "compute_scores", fail_at_step_10)
        command(*arguments)
    command(*arguments)
    scores = {row["step"]: row["fd_pixels"] for row in rows(run / "evaluations.jsonl")}
    assert list(scores) == [20, 10]
    return scores


def test_tensorboard_keeps_scores_after_late_score(data, tmp_path, monkeypatch):
    expected = train_with_late_score(tmp_path, data, "tensorboard", monkeypatch)
    actual = {}
    paths = (tmp_path / "tensorboard" / "icfg").iterdir()
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    for event in sorted(events, key=lambda event: event.wall_time):
        for value in event.summary.value:
            if value.tag == "fd_pixels":  # TensorBoard's data server preempts the points at this step and later.
                actual = {step: score for step, score in actual.items() if step < event.step}
                actual[event.step] = value.simple_value
    assert actual == pytest.approx(expected)


def read_wandb_records(path):
    """Parse an offline run's LevelDB log: a file header of 7 bytes, and then fragments in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if -offset % 2**15 < 7:
            offset += -offset % 2**15
        if kind in (1, 4):  # A full record, or the last fragment of one.
            yield Record.FromString(payload)
            payload = b""


def test_wandb_keeps_late_score(data, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))

    def continue_step_counter(*arguments, original=wandb.init, **options):
        """An offline run starts at step 0. An online run that resumes continues after its last step."""
        wandb_run = original(*arguments, **options)
        if (tmp_path / "run" / "evaluations.jsonl").exists():
            wandb_run.log({"placeholder": 0}, step=20, commit=True)
        return wandb_run

    monkeypatch.setattr(wandb, "init", continue_step_counter)
    expected = train_with_late_score(tmp_path / "run", data, "wandb", monkeypatch)
    wandb.teardown()
    records = [record for path in tmp_path.glob("run/wandb/offline-*/*.wandb") for record in read_wandb_records(path)]
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    assert {row.get("step", row["_step"]): row["fd_pixels"] for row in history if "fd_pixels" in row} == expected
    assert [(row["step"], row["_step"]) for row in history if "previews" in row] == [(10, 10), (20, 20)]
    assert ("*", "step") in {(record.metric.glob_name, record.metric.step_metric) for record in records}
