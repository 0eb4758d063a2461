import re
import shutil
import subprocess

import pytest

from icfg.experiments.report import formats, latex
from icfg.experiments.report.blocks import EmbeddedImage, Gallery, Heading, Table
from icfg.experiments.report.digits import Number, even, with_best_in_bold

SCORES = Table("scores", "Scores", ["run", "score ↓"], [["a", Number(-1.5, 2, 0.25, bold=True)], ["b", Number(3, 2)]])


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([312.456, 7.9, 1234.5], ["312.46", "7.90", "1,234.50"]),
        ([0.25, 0.003125, -0.0071], ["0.25000", "0.00313", "-0.00710"]),
        ([0.5, 0.4, -1e-12], ["0.50000", "0.40000", "0.00000"]),
        ([0.0, 0.0], ["0.00", "0.00"]),
    ],
)
def test_a_column_has_one_number_of_decimals(values, texts):
    assert [number.text for number in even(values)] == texts


def test_all_that_look_best_are_bold_unless_there_is_no_rival():
    numbers = [Number(value, 2) for value in (8.104, 8.096, 8.11)]
    assert [number.bold for number in with_best_in_bold(numbers, lower_is_better=True)] == [True, True, False]
    assert [number.bold for number in with_best_in_bold(numbers, lower_is_better=False)] == [False, False, True]
    assert not with_best_in_bold(numbers[:1], lower_is_better=True)[0].bold


def test_every_kind_of_block_escapes_its_text():
    text = '"><script>{{ 6 * 7 }}<< 6 * 7 >>'
    gallery = Gallery(text, [EmbeddedImage(text, "image/png", b"")], text, folded=True)
    blocks = [text, Heading(text), Table("name", text, [text], [[text]], text), gallery]
    for render in (formats.to_html, formats.to_markdown, latex.to_fragment):
        output = render(blocks)
        assert "<script>" not in output and "{{ 42" not in output
    assert formats.to_html(blocks).count("&#34;&gt;&lt;script&gt;{{ 6 * 7 }}") == 10


def test_each_format_shows_a_table_in_its_own_way():
    assert '<tr><td>a</td><td class="number"><b>-1.50</b> ± 0.25</td></tr>' in formats.to_html([SCORES])
    assert "| --- | ---: |\n| a | **-1.50** ± 0.25 |\n| b | 3.00 |\n" in formats.to_markdown([SCORES])
    assert '"run","score ↓","deviation of score ↓"\n"a",-1.5,0.25\n"b",3,""\n' in formats.to_csv([SCORES])
    assert [line for line in latex.to_booktabs(SCORES).splitlines() if not line.startswith("%")] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"run & score $\downarrow$ \\",
        r"\midrule",
        r"a & \textbf{$-$1.50} $\pm$ 0.25 \\",
        r"b & 3.00\phantom{ $\pm$ 0.25} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_the_fragment_cuts_a_large_table_and_loses_no_cell():
    rows = [[f"r{row}", *(f"c{row}x{column}" for column in range(20))] for row in range(100)]
    fragment = latex.to_fragment([Table("large", "Large", ["row", *map(str, range(20))], rows)])
    assert sorted(re.findall(r"c\d+x\d+", fragment)) == sorted(cell for row in rows for cell in row[1:])
    assert max(piece.count(r"\\") for piece in fragment.split(r"\begin")) < 40 and "rule" not in fragment


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_the_fragment_without_a_package_and_a_table_with_booktabs(tmp_path):
    names = ["[a]", "*b", "(c)", r"#$%&_{}\^~|<>`", "λ--β é", "two\nlines"]
    odd = Table("odd", names[-1], names, [[name] * len(names) for name in names], names[-1], rule_above=2)
    documents = {
        "": latex.to_fragment([Heading(names[3]), *names, SCORES, odd]),
        r"\usepackage{booktabs}": latex.to_booktabs(SCORES) + latex.to_booktabs(odd),
    }
    for preamble, body in documents.items():
        source = rf"\documentclass{{article}}{preamble}\begin{{document}}" + f"\n{body}\n" + r"\end{document}"
        (tmp_path / "paper.tex").write_text(source)
        result = subprocess.run(
            ["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True
        )
        assert result.returncode == 0, result.stdout.decode(errors="replace")
