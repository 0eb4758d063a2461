import json
import re

import pytest
from jobs import command

from icfg.runtime.errors import UserError


def test_the_quick_benchmark_writes_labelled_rows(tmp_path):
    command("benchmark", "--quick", "--json", tmp_path / "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert {row["name"].split()[0] for row in rows} == {"prepare", "train", "score", "one"}
    assert all(row["speedup"] == row["baseline_seconds"] / row["seconds"] and row["peak_gib"] > 0 for row in rows)
    assert not any("official" in row["baseline"] for row in rows)


def test_fp16s_error_grows_with_the_order_of_the_term(trained, capsys):
    command("benchmark", "--precision", trained)
    errors = [[*map(float, re.findall(r"([0-9.]+)%", line))] for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert len(errors) == 6 and all(guided < first < second for first, second, guided in errors)


def test_a_folder_that_is_not_the_peer_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a checkout"):
        command("benchmark", "--peer", tmp_path)


def test_the_table_of_targets_says_what_it_measured_and_on_what(tmp_path):
    command("benchmark", "--quick", "--targets", tmp_path / "all.md")
    title, _, _, _, *table = (tmp_path / "all.md").read_text().splitlines()
    assert title.startswith("CPU") and "small networks" in title
    assert len(table) == 6 and all(re.match(r" [0-9]", line.split("|")[2]) for line in table)
    assert "as fast as our model run plainly" in table[0] and "tuned by hand" in table[1]
    assert table[2].startswith("| a score") and "as fast as our model run plainly" in table[2]

    command("benchmark", "--quick", "--targets", tmp_path / "none.md", "--seconds", 0)
    assert (tmp_path / "none.md").read_text().count("not measured (out of time)") == 6
    with pytest.raises(UserError, match="needs a GPU"):
        command("benchmark", "--targets", tmp_path / "cpu.md")
