"""Ranks read what other ranks have just written, although each caches its failed lookups as an NFS client does."""

from pathlib import Path

import pytest
from jobs import Job, rows

from icfg.runtime.errors import UserError
from icfg.storage.run import Run
from icfg.training import launch

NFS_CLIENT = ("--plugins", Path(__file__).parent / "support" / "nfs_client.py")


def test_new_run_prepares_trains_and_scores_on_two_nodes(tmp_path):
    """Without data.path, the ranks also exchange the shards, manifest, statistics, mirrored latents and text cache."""
    run = tmp_path / "runs" / "new"
    flags = ("--data.text_cache", "true", "--data.flip", "true", "--train.steps", 10)
    output = Job(("train", "--config", "smoke", "--run_dir", run, *flags, *NFS_CLIENT), tmp_path / "log", 2).succeed()
    assert "reading text states from" in output and "warning" not in output
    assert [row["step"] for row in rows(run / "evaluations.jsonl")] == [10]


def test_run_that_appears_late_is_awaited(trained, monkeypatch):
    answers = iter([False, False])
    monkeypatch.setattr(Run, "exists", lambda self: next(answers, True))
    launch._require_shared_storage(Run(trained))
    assert next(answers, "exhausted") == "exhausted"


def test_unshared_run_directory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "VISIBILITY_TIMEOUT_SECONDS", 0)
    with pytest.raises(UserError, match=f"not every machine sees {tmp_path}"):
        launch._require_shared_storage(Run(tmp_path))
