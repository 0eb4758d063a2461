"""Compare runs on one HTML page, with its tables as Markdown, CSV and LaTeX and its plots as PDF files."""

from collections.abc import Sequence

from icfg.experiments.report import SUFFIXES
from icfg.runtime.errors import require
from icfg.runtime.paths import expand, expand_input
from icfg.tools import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("report", __doc__, ())
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Runs to compare. Differences are against the first.")
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE.html",
        help="The page to write. FILE.md, FILE.csv, FILE.tex and the folder FILE-files go beside it, and the name of "
        "any of the four files may stand here. They replace an earlier report, and no other file.",
    )
    arguments, _ = parser.read(argv)
    out = expand(arguments.out, "--out")
    require(out.suffix in SUFFIXES, f"--out must name a file that ends in .html, .md, .csv or .tex, not {out}")

    from icfg.experiments.report.runs import read_groups

    groups = read_groups([expand_input(folder, "RUN") for folder in arguments.runs])

    from icfg.experiments.report.report import write_report

    written = write_report(groups, out)
    print(f"wrote {', '.join(map(str, written))}")


if __name__ == "__main__":
    cli.run(main)
