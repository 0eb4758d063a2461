"""Exports and reports are made to be passed on, so they hold no path of the machine that made them."""

import shutil

import numpy as np
import pytest
from jobs import command, rows, smoke

from icfg.experiments.report.paper import departures
from icfg.experiments.report.runs import read_groups
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError


@pytest.fixture
def home(tiny_encoders, tmp_path):
    """A user's folder with encoders, data and a run."""
    home = tmp_path / "alice"
    flags = []
    for role, folder in tiny_encoders.items():
        flags += [f"--encoders.{role}", shutil.copytree(folder, home / role)]
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", home / "data", "--limit", 8, *flags)
    command(*smoke(home / "run", home / "data", *flags, "--train.steps", 1, "--evaluation.samples", 2))
    return home


def assert_no_path(folder, root):
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert len(files) >= 3 and not any(b"alice" in content or bytes(root) in content for content in files)


def test_an_export_finds_local_encoders_here_and_asks_for_them_elsewhere(home, tmp_path, monkeypatch):
    command("convert", "export", home / "run", "--out", export := home / "export")
    assert_no_path(export, tmp_path)
    expected = Pipeline.from_pretrained(home / "run")("a", steps=2)
    np.testing.assert_array_equal(Pipeline.from_pretrained(export)("a", steps=2), expected)
    command("convert", "import", export, "--out", home / "imported")
    command("convert", "export", home / "imported", "--out", home / "again")
    assert_no_path(home / "again", tmp_path)

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(UserError, match=r"local:autoencoder-\w+ stands for a folder.*--encoders\.autoencoder"):
        Pipeline.from_pretrained(export)
    elsewhere = Pipeline.from_pretrained(export, autoencoder=str(home / "autoencoder"), clip=str(home / "clip"))
    np.testing.assert_array_equal(elsewhere("a", steps=2), expected)


def test_a_report_holds_no_path_even_where_it_tells_of_missing_data(home, tmp_path, capsys):
    shutil.rmtree(home / "data")
    command("report", home / "run", "--out", home / "report" / "report.html")
    assert_no_path(home / "report", tmp_path)
    assert "No histogram" in (home / "report" / "report.md").read_text() and str(home) in capsys.readouterr().err


def test_departures_from_the_papers_recipe_name_no_path(home):
    protocol = rows(home / "run" / "evaluations.jsonl")[0]["protocol"]
    inception = {"extractor": "inception-legacy_pytorch", "resolution": 256, "count": 40_504}
    protocol |= {"samples": 10_000, "sampler": {"solver": "uvit", "steps": 50}, "references": {"inception": inception}}
    protocol["guidance"]["v"] = 0.0
    found = "; ".join(departures(protocol, read_groups([home / "run"])[0].entries))
    assert "openai → a local folder" in found and "alice" not in found
