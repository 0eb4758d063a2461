import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from jobs import command, rows, smoke
from matplotlib.figure import Figure
from PIL import Image
from reports import CFG, PROTOCOL, RECIPE, Report, decode, make_run, make_seed, score
from scipy import stats

from icfg.datasets.manifest import FORMAT, Dataset
from icfg.evaluation import curves
from icfg.experiments import study_results
from icfg.experiments.report import paper, plots, previews
from icfg.experiments.report.blocks import Plot
from icfg.experiments.report.ownership import BLANK_SEAL
from icfg.experiments.report.runs import read_groups
from icfg.runtime.errors import UserError
from icfg.runtime.nested import merged
from icfg.runtime.sections import stored_form, updated
from icfg.storage.run import Run
from icfg.tools.report import main
from icfg.training.config_files import load_config


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add_previews(run, *steps, colour="red"):
    (run / "previews").mkdir(exist_ok=True)
    for step in steps:
        Image.new("RGB", (16, 16), colour).save(run / "previews" / f"step-{step:09d}.png")
    return run


@pytest.fixture
def figures(monkeypatch):
    """The report's figures by file name. They are not rendered, which would take most of the time."""
    kept = {}

    def keep(figure, name, caption):
        kept[name] = figure
        return Plot(caption, "image/svg+xml", b"", name, BLANK_SEAL.encode())

    monkeypatch.setattr(plots, "_plot", keep)
    return kept


@pytest.fixture
def report(tmp_path, figures):
    """Return a function that makes a report."""
    return lambda *runs: Report(tmp_path / "report.html", *runs)


def test_a_real_run_gives_a_self_contained_page_and_is_left_as_it_was(trained, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in trained.rglob("*")}

    before, page = state(), Report(tmp_path / "new" / "report.html", trained)
    assert state() == before
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith("data:") for link in links) and "script" not in dict(page.tags)
    assert len(page.jpegs()) == 3  # One is at the top, and two show the progress.
    # The score and the three losses are drawn by step and by device hour, and β is drawn once.
    pdfs = [path.read_bytes() for path in page.folder.glob("*.pdf")]
    assert sum(b"<svg" in decode(link) for link in links) == len(pdfs) == 9
    assert all(b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/Subtype /Image" not in pdf for pdf in pdfs)
    assert all(b"/MediaBox [ 0 0 234 " in pdf for pdf in pdfs)  # That is 3.25 inches.
    assert page.table("Best")[0][1] == "FD-pixels (too few samples) ↓"
    scores = rows(trained / "evaluations.jsonl")
    assert page.table("FD-pixels (too few samples) by")[1:] == [[str(r["step"]), str(r["fd_pixels"])] for r in scores]
    assert "has no FID" in page.text and not any("FID" in caption for caption, _ in page.tables)


def test_beta_is_algorithm_1_on_the_shards_unless_they_are_others(trained, data, report, tmp_path):
    dataset = Dataset(data)
    split = dataset.split("train")
    free = [dataset.manifest.r_mean / np.maximum(split[n].r, 1e-6) for n in range(len(split))]
    mean, square = (np.mean([np.mean(own.clip(0.25, 2.5) ** power) for own in free]) for power in (1, 2))
    bounded = np.mean([np.mean((own < 0.25) | (own > 2.5)) for own in free])
    *_, row = report(trained).table("β by run")
    assert list(map(float, row[3:6])) == pytest.approx([mean, (square - mean**2) ** 0.5, bounded])
    assert row[6] == "64 of 64 images"

    run, other = shutil.copytree(trained, tmp_path / "run"), shutil.copytree(data, tmp_path / "other")
    Run(run).write_config(stored_form(load_config(run / "config.yaml", {"data": {"path": str(other)}})))
    manifest = FORMAT.read(other / "manifest.json")
    manifest["splits"]["train"]["content"] = "another"
    FORMAT.write(other / "manifest.json", manifest)
    page = report(run)
    assert page.table("β by run")[1][6] == "the log" and "not those that it was trained on" in page.text


def test_without_shards_beta_comes_from_the_log(report, tmp_path):
    page = report(make_run(tmp_path / "a"))
    assert list(map(float, page.table("β by run")[1][3:6])) == pytest.approx([1.0, 0.02**0.5, 0.25])
    assert "No histogram" in page.text and "No run has a score yet" in page.text


def test_seeds_give_the_paired_t_interval_over_those_in_common(report, tmp_path):
    cfg, icfg = {0: 8.1, 1: 8.4, 2: 8.0, 3: 20.0}, {2: 7.9, 0: 7.8, 1: 8.3}
    runs = [make_seed(tmp_path / "cfg" / f"s{s}", s, score(50_000, v), **CFG) for s, v in cfg.items()]
    runs += [
        make_seed(tmp_path / "icfg" / f"s{s}", s, score(50_000, v), train={"log_every": s}) for s, v in icfg.items()
    ]
    _, row = report(*runs).table("FID minus that of cfg/s{0,1,2,3}")
    interval = stats.ttest_rel([icfg[s] for s in range(3)], [cfg[s] for s in range(3)]).confidence_interval()
    assert list(map(float, row[2:5])) == pytest.approx([-1 / 6, *interval])
    assert (row[0], row[5]) == ("icfg/s{2,0,1}", "paired t over 3 seeds")


def test_single_runs_give_the_jackknife_interval_or_none(report, tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 10))  # Each value is the mean score of one group of images.

    def scores(groups):
        left_out = [np.delete(groups, g).mean() for g in range(10)]
        return score(50_000, groups.mean(), jackknife={"fid": left_out}), score(100_000, groups[0])

    page = report(make_run(tmp_path / "a", *scores(a), **CFG), make_run(tmp_path / "b", *scores(b)))
    _, first, second = page.table("FID minus that of a")
    assert list(map(float, first[3:5])) == pytest.approx(list(stats.ttest_rel(b, a).confidence_interval()))
    assert first[5] == "paired resampling" and "sampling noise only, not training noise" in page.text
    assert float(second[2]) == b[0] - a[0] and second[3:] == ["", "", "no interval: no resampled scores"]


def test_protocols_never_share_a_table_and_the_papers_rows_stand_only_beside_its_own(report, tmp_path):
    other = score(50_000, 5.5, {"samples": 30_000})
    page = report(make_run(tmp_path / "a", score(100_000, 12.0), score(50_000, 30.0), other))
    first, second = (table for caption, table in page.tables if caption.startswith("FID by"))
    assert first[:2] == [["step", "a", "paper: CFG", "paper: ICFG"], ["50000", "30.0", "34.23", "24.69"]]
    assert first[-1] == ["800000", "", "8.1", "7.92"] and len(first) == 17 and "inferred" in page.text
    assert "| 100,000 | 12.00 | 13.64 | 13.51 |" in page.files["md"] and "| 8.10 | 7.92 |" in page.files["md"]
    assert second == [["step", "a"], ["50000", "5.5"]] and "samples: 10000 → 30000" in page.text
    assert next(table for caption, table in page.tables if "Best" in caption)[1:] == [
        ["a", "12.0", "100000", "6.0"],
        ["paper: CFG", "8.1", "800000", ""],
        ["paper: ICFG", "7.92", "800000", ""],
    ]


@pytest.mark.parametrize(
    ("count", "cmmd_extractor", "expected"),
    [(40_504, "cmmd-0", ["KID, CMMD"]), (30_000, "cmmd-official-0", ["KID"]), (10_000, "cmmd-0", [])],
)
def test_metrics_that_use_only_some_of_the_references_are_named(report, tmp_path, count, cmmd_extractor, expected):
    references = {
        "inception": {"count": count},
        "cmmd": {"extractor": cmmd_extractor, "resolution": 336, "count": count},
    }
    protocol = {"metrics": ["fid", "kid", "cmmd"], "references": references}
    info = {"cmmd": {"label": "CMMD", "lower_is_better": True}}
    page = report(make_run(tmp_path / "run", score(1, 9.0, protocol, kid=0.1, cmmd=0.7, metric_info=info)))
    assert re.findall(r"only 10,000 of the reference images, at even spacing: ([A-Z, ]+)", page.text) == expected


def test_any_departure_from_table_4_is_found(tmp_path):
    (entry,) = read_groups([make_run(tmp_path / "a", seed=5, train={"steps": 1000}, **CFG)])[0].entries
    protocol = json.loads(json.dumps(PROTOCOL))
    assert paper.departures(protocol, [entry]) == []
    references = ({"extractor": "inception-clean"}, {"resolution": 512}, {"count": 5000}, {"count": None})
    for change in (
        *({"samples": 9999}, {"weights": "model"}, {"guidance": {"w": 2.0}}, {"guidance": {"v": 0.25}}),
        *({"sampler": {"steps": 20}}, {"sampler": {"solver": "ddim"}}),
        *({"references": {"inception": reference}} for reference in references),
    ):
        assert len(paper.departures(merged(protocol, change), [entry])) == 1, change
    for change in ({"model": {"depth": 16}}, {"train": {"batch_size": 64}}, {"init_from": "b"}, {"ema": {"rate": 0.9}}):
        assert len(paper.departures(protocol, [entry, replace(entry, config=updated(entry.config, change))])) == 1
    assert paper.departures(protocol, [replace(entry, log={})]) == ["a, it was not trained here"]


def test_table_4_requires_coco_training_data(trained, data, tmp_path, monkeypatch):
    (entry,) = read_groups([make_run(tmp_path / "a")])[0].entries
    flipped = replace(entry, config=updated(entry.config, {"data": {"flip": True}}))
    assert paper.departures(PROTOCOL, [flipped]) == ["a, data.flip: False → True"]

    metadata = Run(trained).checkpoint(20).metadata
    protocol = PROTOCOL | {"prompts": metadata.recipe["data"]["val"], "encoders": metadata.fingerprints}
    config = updated(entry.config, {"data": {"path": str(data)}})
    with_signatures = replace(entry, metadata=metadata)
    with_manifest = replace(entry, config=config, metadata=replace(metadata, training_sets=None))
    for each in (with_signatures, with_manifest):
        assert paper.departures(protocol, [each]) == ["a, training images: 82,783 → 64"]
    monkeypatch.setattr(paper, "TRAINING_IMAGE_COUNT", 64)
    assert paper.departures(protocol, [with_signatures, with_manifest]) == []
    (departure,) = paper.departures(protocol | {"prompts": "other"}, [with_manifest])
    assert "another dataset" in departure


def test_live_imported_unscored_namesake_and_repeated_runs(report, tmp_path, capsys):
    live = make_run(tmp_path / "x" / "run", score(150_000, 9.0))
    with (live / "metrics.jsonl").open("a") as file:
        file.write('{"step": 16')
    imported = make_run(tmp_path / "y" / "run", score(0, 6.0), log=[], seed=1)
    with Run(live).writing():
        page = report(live, imported, make_run(tmp_path / "z" / "new", log=[]), live / ".." / "run")
    assert [row[0] for row in page.table("Runs")[1:]] == ["x/run", "y/run", "z/new"]
    assert "given twice" in capsys.readouterr().err
    assert page.table("Best")[1:] == [["x/run", "9.0", "150000", ""], ["y/run", "6.0", "0", ""]]
    assert page.table("FID minus")[1][:3] == ["y/run", "0 against 150,000", "-3.0"]
    assert [row[0] for row in page.table("β by run")[1:]] == ["x/run"]


def test_names_stay_text(tmp_path):
    name = "=1+1 <b>&$\\bad{$_|[x](y)%\n"
    page = Report(tmp_path / "report.html", make_run(tmp_path / name, score(1, 1.0)))
    one_line = name.replace("\n", "\\n")
    assert "b" not in dict(page.tags) and one_line in page.text
    assert page.table("Runs")[1][0] == f"'{one_line}"
    assert r"| =1+1 \<b\>\&\$\\bad{\$\_\|\[x\](y)%\\n |" in page.files["md"]
    tex = r"=1+1 \textless{}b\textgreater{}\&\$\textbackslash{}bad\{\$\_\textbar{}{[}x{]}(y)\%\textbackslash{}n & "
    assert tex in page.files["tex"]


def test_legends_are_literal_and_lie_beside_the_axes_within_the_figure(report, figures, tmp_path):
    names = ["_first", r"$\bad{$", "опыт-β", "long-" * 30, "\U00013000"]
    report(*(make_run(tmp_path / name, score(1, 2.0), score(2, 1.0), log=[]) for name in names))
    figure = figures["fid-by-step"]
    figure.savefig(io.BytesIO(), format="png")
    (box,), (axes,) = figure.legends, figure.axes
    *texts, rare = (text.get_text().replace("\n", "") for text in box.get_texts())
    assert texts == names[:-1] and rare in (names[-1], r"\U00013000")
    extent = box.get_window_extent()
    assert figure.bbox.contains(*extent.min) and figure.bbox.contains(*extent.max)
    assert not extent.overlaps(axes.get_tightbbox()) and axes.bbox.height / figure.dpi > 1.5


def test_the_answer_comes_before_the_protocols(report, tmp_path):
    scores = score(40_000, 12.0), score(80_000, 11.0)
    page = report(add_previews(make_run(tmp_path / "a", *scores, **CFG), 5), make_run(tmp_path / "b", *scores))
    headings = re.findall("<h2>(.*)</h2>", page.files["html"])
    assert headings[:5] == ["Samples", "Best scores", "Curves", "Settings that differ", "Protocol 1 and its caveats"]


def test_best_scores_average_each_seeds_best_and_bold_follows_the_metrics_direction(report, tmp_path):
    def scored(step, fid, mine):
        info = {"fid": {"label": "FID", "lower_is_better": True}, "mine": {"label": "Mine", "lower_is_better": False}}
        return score(step, fid, {"metrics": ["fid", "mine"]}, mine=mine, metric_info=info)

    page = report(
        make_seed(tmp_path / "s0", 0, scored(40_000, 9.0, 0.002), scored(80_000, 9.5, 0.9), **CFG),
        make_seed(tmp_path / "s1", 1, scored(40_000, 12.0, 0.9), scored(80_000, 10.0, 0.004), **CFG),
        make_seed(tmp_path / "s2", 2, **CFG),
        make_run(tmp_path / "b", scored(120_000, 9.503, 0.0125)),
    )
    header, seeds, single, *_ = page.table("Best checkpoint")
    assert header[:5] == ["run", "FID ↓", "deviation of FID ↓", "Mine ↑", "deviation of Mine ↑"]
    assert list(map(float, seeds[1:5])) == pytest.approx([9.5, 0.5**0.5, 0.003, 2e-6**0.5])
    assert single[1:3] == ["9.503", ""] and "**" not in page.files["csv"] and "no score yet: s2" in page.text
    # The two FIDs look the same, so both are bold. The paper's are lower, and are not.
    assert "| s{0,1} | **9.50** ± 0.71 | 0.00300 ± 0.00141 | 40,000 to 80,000 | 3.00 | without s2: " in page.files["md"]
    assert "| b | **9.50** | **0.01250** | 120,000 | 8.00 |  |\n| paper: CFG | 8.10 |" in page.files["md"]
    assert (
        "<b>0.01250</b>" in page.files["html"] and r"\textbf{0.01250}" in (page.folder / "best-scores.tex").read_text()
    )
    assert [row[:2] for row in page.table("Each seed")[1:4]] == [["s0", "9.0"], ["s1", "10.0"], ["b", "9.503"]]


def test_runs_of_other_guidance_both_open_the_page_and_neither_is_bold(report, tmp_path):
    a, b = make_run(tmp_path / "a", score(1, 9.0)), make_run(tmp_path / "b", score(1, 8.0, {"guidance": {"w": 2.5}}))
    page = report(a, b)
    assert page.table("Protocol 1: guidance.w = 1. Best")[1][:2] == ["a", "9.0"]
    assert page.table("Protocol 2: guidance.w = 2.5. Best")[1:] == [["b", "8.0", "1", "5e-05"]]
    assert "**" not in page.files["md"] and "minus" not in page.text

    # A new protocol takes the number 2, but each file keeps its meaning.
    (second,) = page.folder.glob("best-scores-protocol-*.tex")
    Run(a).evaluations.append(score(0, 7.0, {"samples": 100}))
    report(a, b)
    assert "b & 8.00" in second.read_text() and "a & 9.00" in (page.folder / "best-scores.tex").read_text()


def test_the_settings_table_has_what_differs_and_no_path(report, tmp_path):
    parent = make_run(tmp_path / "a", train={"log_every": 7}, encoders={"clip": "/alice/clip"})
    start = {"branch_from": str(parent / "checkpoints" / "step-000050000"), "encoders": {"clip": "/alice/other/clip"}}
    plugin = {
        "loss": {"terms": ["denoising", "unloaded"], "unloaded": {"weight": 0.125}},
        "init_from": "/alice/weights",
    }
    runs = [parent, make_run(tmp_path / "b", **start), make_run(tmp_path / "c", data={"path": "/alice/data"}, **plugin)]
    page = report(*runs, make_run(tmp_path / "d", log=[], model={"depth": 16}, optimizer={"lr": 1.0}))
    assert {name: cells for name, *cells in page.table("Settings")} == {
        "setting": ["a", "b", "c", "d"],
        "init_from": ["null", "null", "outside source 1", "unknown"],
        "branch_from": ["null", "a at step 50,000", "null", "unknown"],
        "data.path": ["data set 1", "data set 1", "data set 2", "unknown"],
        "encoders.clip": ["local path 1", "local path 2", RECIPE.encoders.clip, RECIPE.encoders.clip],
        "model.depth": ["12", "12", "12", "16"],
        "loss.terms": ["[denoising]", "[denoising]", "[denoising, unloaded]", "unknown"],
        "loss.unloaded.weight": ["n/a", "n/a", "0.125", "unknown"],
    }
    for text in (*page.files.values(), *map(bytes.decode, contents(page.folder).values())):
        assert "alice" not in text and str(tmp_path) not in text


def test_samples_stand_at_the_last_common_step_or_else_the_nearest(report, tmp_path):
    a = add_previews(make_run(tmp_path / "a", guidance={"w": 3.0}), 10, 20, 30)
    b = add_previews(make_run(tmp_path / "b", guidance={"w": 1.5}), 10, 20, 25, colour="blue")
    (first, red), (second, blue), *_ = report(a, b).jpegs()
    assert (first, second) == ("a, step 20; guidance.w = 3", "b, step 20; guidance.w = 1.5")
    assert [np.array(Image.open(io.BytesIO(data)))[0, 0].argmax() for data in (red, blue)] == [0, 2]

    page = report(a, add_previews(make_run(tmp_path / "c", guidance={"w": 3.0}), 7, 21), make_run(tmp_path / "d"))
    assert [caption for caption, _ in page.jpegs()[:2]] == ["a, step 20", "c, step 21"]
    assert "the steps differ" in page.text and "no preview: d" in page.text and "noise may differ" in page.text


def test_what_the_page_says_of_shared_prompts_is_true_of_the_previews(trained, data, report, tmp_path):
    def first_captions(run):
        """The text below the first row of images, which is black and white while the images have colours."""
        grid = np.array(Image.open(run / "previews" / "step-000000010.png").convert("RGB"))
        return grid[(grid.min(axis=2) == grid.max(axis=2)).all(axis=1)].tobytes()

    flags = ("--train.steps", 10, "--evaluation.every", 0, "--seed", 1, "--policy.p_uncond", 0.2)
    command(*smoke(same := tmp_path / "same", data, *flags))
    command(*smoke(other := tmp_path / "other", data, *flags, "--evaluation.seed", 5))
    assert first_captions(trained) == first_captions(same) != first_captions(other)
    assert "the same prompt and the same initial noise" in report(trained, same).text
    assert "their prompts come from other data or another evaluation.seed" in report(trained, other).text

    # Settings that came after a preview do not describe it.
    command("train", "--resume", same, "--train.steps", 11, "--evaluation.seed", 5, "--guidance.w", 9)
    page = report(trained, same)
    assert page.jpegs()[1][0] == "same, step 10" and "the same prompt and the same initial noise" in page.text


def test_a_long_run_is_folded_averaged_and_cut_short_only_for_the_paper(report, figures, tmp_path):
    log = [{"step": step, "loss": float(step), "device_hours": step**2 / 1e6} for step in range(2, 1602, 2)]
    scores = [score(step, 5.0 + abs(step - 77), {"samples": 7}) for step in range(1, 501)]
    page = report(make_run(tmp_path / "a", *scores, log=log))
    assert len(page.table("FID by checkpoint")) == 501 and "<details><summary>FID by checkpoint" in page.files["html"]
    excerpt = (page.folder / "fid-by-checkpoint.tex").read_text()
    assert excerpt.count(r"\\") < 35 and r"77 & \textbf{5.00}" in excerpt and "500 & 428.00" in excerpt
    assert "of its 500 rows" in excerpt and "499 & 427.00" in page.files["tex"]

    (loss,), (fid,) = (figures[name].axes[0].lines for name in ("training-loss-by-step", "fid-by-device-hours"))
    assert list(loss.get_xdata()) == list(loss.get_ydata()) == list(range(3, 1601, 4))
    hours = np.interp(range(1, 501), range(0, 1602, 2), np.arange(0, 1602, 2) ** 2 / 1e6)
    assert fid.get_xdata() == pytest.approx(hours) and min(fid.get_ydata()) == 5.0


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([300, 30, 12, 9], "log"),
        ([300, np.nan, 12, 9], "log"),
        ([12, 10, 9], "linear"),
        ([0.01, 0.5, 0.8, 0.9], "linear"),
        ([300, 30, 12, 0], "linear"),
        ([0.3, 0.01, -0.001], "linear"),
        ([], "linear"),
    ],
)
def test_the_values_of_all_panels_choose_the_scale(values, scale):
    left, right = Figure().subplots(1, 2)
    curve = curves.Curve(range(len(values)), values)
    curves.draw_curves([curves.Panel(left, [curve]), curves.Panel(right, [])], "score")
    assert left.get_yscale() == right.get_yscale() == scale


def test_any_metric_can_have_a_chance_level(tmp_path, monkeypatch):
    figures = []
    for module in (curves, study_results):
        monkeypatch.setattr(module, "write_plot", lambda path, figure, dpi: figures.append(figure))
    values = {"mine": 0.5, "mine_by_chance": 0.25, "other": 3.0}
    curves.save_score_curves([score(10, 0.5, {"metrics": ["mine", "other"]}, **values)], tmp_path / "scores.png")
    labels = {"variant": "a", "sampling": "guided", "seed": 0, "step": 10}
    study_results.write_results([labels | {"TFLOP": 1.0} | values], {}, set(), tmp_path)

    assert len(figures) == 2
    for figure in figures:
        mine, other = figure.axes
        _, chance = mine.lines
        assert list(chance.get_ydata()) == [0.25, 0.25] and len(other.lines) == 1
    assert "by_chance" not in (tmp_path / "study.md").read_text()


def test_previews_fit_the_budget_and_end_with_the_last(report, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(previews, "MAX_BYTES", 60_000)
    run = make_run(tmp_path / "a")
    (run / "previews").mkdir()
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8))
    for step in range(2, 12):
        noise.save(run / "previews" / f"step-{step:09d}.png")
    (run / "previews" / "step-000000001.png").write_bytes(b"half")
    captions, images = zip(*report(run).jpegs(), strict=True)
    assert captions == ("a, step 11", *(f"step {step}" for step in (3, 5, 7, 9, 11)))
    assert sum(map(len, images)) <= 60_000 and "left out" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".html", ".md", ".csv", ".tex"])
def test_only_an_earlier_report_is_replaced(report, tmp_path, suffix):
    run, theirs = make_run(tmp_path / "a", log=[]), tmp_path / f"report{suffix}"
    theirs.write_text("mine")
    with pytest.raises(UserError, match="not an earlier report"):
        report(run)
    assert list(tmp_path.glob("report.*")) == [theirs] and theirs.read_text() == "mine"
    theirs.unlink()
    assert report(run).files == report(run).files


def test_any_of_the_four_suffixes_gives_the_same_bytes(tmp_path):
    run = make_run(tmp_path / "a", score(1, 2.0), score(2, 1.0), log=[])
    for suffix in ("html", "md", "csv", "tex"):
        # The user's own style must not change the plots.
        with matplotlib.rc_context({"font.size": 4 * len(suffix), "pdf.fonttype": 3}):
            main([str(run), "--out", str(tmp_path / suffix / f"v1.2.{suffix}")])
    first, *others = (contents(tmp_path / suffix) for suffix in ("html", "md", "csv", "tex"))
    assert all(other == first for other in others) and {"v1.2.html", "v1.2-files/fid-by-step.pdf"} <= first.keys()


def test_a_rerun_removes_its_stale_files_and_keeps_the_users(report, tmp_path):
    a, b = (make_run(tmp_path / name, score(1, 2.0), score(2, 1.0), seed=0) for name in "ab")
    folder = report(a, b).folder
    shutil.copy(folder / "fid-by-step.pdf", folder / "final.pdf")
    (folder / "notes.tex").write_text("mine")
    (folder / "link.tex").symlink_to("runs.tex")
    with (folder / "fid-differences.tex").open("a") as file:
        file.write("% edited")
    report(make_run(tmp_path / "c", log=[]))
    assert contents(folder).keys() == {"runs.tex", "final.pdf", "notes.tex", "link.tex", "fid-differences.tex"}

    before = contents(tmp_path)
    with pytest.raises(UserError, match=r"fid-differences\.tex was edited"):
        report(a, b)
    assert contents(tmp_path) == before


def test_a_file_in_the_place_of_the_folder_is_a_clash(report, tmp_path):
    (tmp_path / "report-files").write_text("mine")
    with pytest.raises(UserError, match="is not a folder"):
        report(make_run(tmp_path / "a"))
    assert not list(tmp_path.glob("report.*"))


def test_bad_arguments_are_named(report, tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        report(tmp_path / "nothing")
    with Run(tmp_path / "starting").writing(), pytest.raises(UserError, match="has not begun"):
        report(tmp_path / "starting")
    with pytest.raises(UserError, match=r"ends in \.html, \.md, \.csv or \.tex"):
        main([str(tmp_path), "--out", str(tmp_path / "report.pdf")])
    with pytest.raises(UserError, match=r"evaluations\.jsonl has a row without"):
        report(make_run(tmp_path / "a", {"step": 1}))


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from icfg.tools.report import main; main(['--help'])"
    assert "FILE.html" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
