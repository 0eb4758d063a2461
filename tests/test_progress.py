"""Progress lines when stdout is not a terminal."""

import pytest
from jobs import command, smoke

from icfg.runtime import processes, progress


@pytest.mark.parametrize(
    ("seconds_per_item", "expected"),
    [
        (0.1, []),
        (
            10,
            [
                "shards: 1/6, 00:10 elapsed, 00:50 left",
                "shards: 4/6, 00:40 elapsed, 00:20 left",
                "shards: 6/6, 01:00 elapsed, 00:00 left",
            ],
        ),
    ],
)
def test_lines_are_rate_limited(monkeypatch, capsys, seconds_per_item, expected):
    finished = []
    monkeypatch.setattr(progress, "monotonic", lambda: seconds_per_item * len(finished))
    for item in processes.progress(range(6), "shards"):
        finished.append(item)
    assert finished == list(range(6)) and capsys.readouterr().out.splitlines() == expected


def test_preparation_and_scoring_print_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0)
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", tmp_path / "data", "--data.text_cache=true")
    command(*smoke(tmp_path / "run", tmp_path / "data", "--train.steps", 2))
    output = capsys.readouterr().out
    assert all(f"\n{label}: 1/" in output for label in ("shards", "text-states-16", "scoring"))
    assert "\r" not in output and "\ntraining:" not in output
