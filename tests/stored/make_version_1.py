"""Makes version_1.tar.xz. It must run with the package `icfg` of commit 1b2b2a1 first on PYTHONPATH, and no later one.

The archive holds what a user of that release had on disk, and under `finished/` what the release then made of it.
"""

import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from icfg import sample, train
from icfg.tools import convert, prepare
from icfg.training.progress import Reports

ROOT = Path("/tmp/icfg-version-1")  # the stored paths lead here, so the tests also find everything moved
SMALL = f"--config smoke --data.path {ROOT}/data --model.width 16 --optimizer.name muon"


def stop_after(steps):
    send, sent = Reports.send, []

    def signalling(self, *arguments):
        send(self, *arguments)
        sent.append(1)
        if len(sent) == steps:
            Reports.send = send
            signal.raise_signal(signal.SIGTERM)

    Reports.send = signalling


torch.set_num_threads(1)
random = np.random.default_rng(0)
(ROOT / "photos").mkdir(parents=True)
for number in range(40):
    Image.fromarray(random.integers(256, size=(4, 5, 3), dtype=np.uint8)).save(ROOT / f"photos/{number:02d}.png")
    (ROOT / f"photos/{number:02d}.txt").write_text(f"a red circle, number {number}\na blue square\n")
prepare.main(f"--config smoke --source {ROOT}/photos --out {ROOT}/data --text_cache".split())

stop_after(12)
train.main(f"{SMALL} --run_dir {ROOT}/run".split())
convert.main(f"export {ROOT}/run --out {ROOT}/export".split())
sample.main(f"--checkpoint {ROOT}/export --prompt circle --repeat 2 --out {ROOT}/samples".split())
stop_after(2)
train.main(f"{SMALL} --run_dir {ROOT}/tuned --init_from {ROOT}/export --train.steps 10".split())

for name in ("run", "tuned"):
    finished = shutil.copytree(ROOT / name, ROOT / "finished" / name)
    train.main(f"--config {finished}/config.yaml --run_dir {finished}".split())
    shutil.copy(max(finished.glob("checkpoints/*/ema.safetensors")), finished)
    shutil.rmtree(finished / "checkpoints")
for previews in list(ROOT.rglob("previews")):
    shutil.rmtree(previews)
archive = Path(__file__).with_name("version_1.tar.xz")
subprocess.run(["tar", "--create", "--xz", "--numeric-owner", "--file", archive, "--directory", ROOT, "."], check=True)
shutil.rmtree(ROOT)
