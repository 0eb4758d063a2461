"""Synthetic runs for reports, and a parser of the report's files."""

import base64
import csv
import io
from html.parser import HTMLParser

from icfg.diffusion import Guidance
from icfg.runtime.nested import merged
from icfg.runtime.sections import stored_form, updated
from icfg.storage.metadata import FORMAT, CheckpointMetadata
from icfg.storage.run import Run
from icfg.tools.report import main
from icfg.training.config_files import load_config

RECIPE = load_config("coco256_icfg", {"train": {"steps": 120_000}})
PROTOCOL = {
    "metrics": ["fid"],
    "samples": 10_000,
    "seed": 0,
    "weights": "ema",
    "guidance": stored_form(Guidance(w=1)),
    "sampler": {"solver": "uvit", "steps": 50, "precision": "fp16"},
    "prompts": "0123",
    "encoders": {"autoencoder": "vae"},
    "references": {
        "inception": {"images": "0123", "extractor": "inception-legacy_pytorch", "resolution": 256, "count": 40_504}
    },
}
CFG = {"policy": {"name": "cfg"}}
LOG = [
    {"step": 40_000, "loss": None, "device_hours": 2.0},
    {"step": 80_000, "loss": 0.2, "device_hours": 4.0, "beta_mean": 0.9, "beta_std": 0.1, "beta_bounded": 0.0},
    {"step": 120_000, "loss": 0.1, "device_hours": 8.0, "beta_mean": 1.1, "beta_std": 0.1, "beta_bounded": 0.5},
]


def score(step, value, protocol=None, **more):
    protocol = merged(PROTOCOL, protocol or {})
    return {"step": step, protocol["metrics"][0]: value, "too_few_samples": [], "protocol": protocol, **more}


def make_run(folder, *scores, log=LOG, **settings):
    run = Run(folder)
    with run.writing():
        run.write_config(stored_form(updated(RECIPE, {"data": {"path": str(folder.parent / "gone")}, **settings})))
        run.note_saved(max((row["step"] for row in scores), default=0))
    for records, content in ((run.evaluations, scores), (run.metrics, log)):
        if content:
            records.append(*content)
    return folder


def make_seed(directory, seed, *scores, last_step=120_000, **settings):
    """Make a run with the metadata of one checkpoint, which records the content of its data and encoders."""
    make_run(directory, *scores, seed=seed, **settings)
    fingerprints = {"autoencoder": "vae", "clip": "clip"}
    recipe = {"seed": seed, "data": {"train": "train", "val": PROTOCOL["prompts"]}, "encoders": fingerprints}
    metadata = CheckpointMetadata(step=last_step, fingerprints=fingerprints, recipe=recipe)
    (checkpoint_directory := Run(directory).checkpoint_folder(last_step)).mkdir(parents=True)
    FORMAT.write(checkpoint_directory / "config.json", stored_form(metadata) | {"checksums": {}})
    return directory


def decode(data_url):
    _, _, encoded = data_url.partition(",")
    return base64.b64decode(encoded)


class Report(HTMLParser):
    """The output of the report command. `tables` come from the CSV file; `tags` and `text` come from the page."""

    def __init__(self, out, *runs):
        super().__init__()
        main([*map(str, runs), "--out", str(out)])
        self.files = {suffix: out.with_suffix(f".{suffix}").read_text() for suffix in ("html", "md", "csv", "tex")}
        self.folder = out.with_name(f"{out.stem}-files")
        self.tables = []
        for block in self.files["csv"].split("\n\n"):
            (caption,), *table = csv.reader(io.StringIO(block))
            if table:
                self.tables.append((caption, table))
        self.tags, self.text = [], ""
        self.feed(self.files["html"])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def table(self, start):
        (table,) = (table for caption, table in self.tables if caption.startswith(start))
        return table

    def jpegs(self):
        """The captions and the bytes of the samples, in the order of the page."""
        images = [attributes for tag, attributes in self.tags if tag == "img"]
        return [(image["alt"], decode(image["src"])) for image in images if image["src"].startswith("data:image/jpeg")]
