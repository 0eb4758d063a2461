"""What is timed: sizes for each kind of machine, and stand-ins for weights and photos that need no download."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import open_clip
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from icfg.runtime.devices import default_device
from icfg.runtime.nested import merged
from icfg.runtime.sections import updated
from icfg.training.config import Config
from icfg.training.config_files import load_config

WORDS = "a man woman dog cat bus train table kitchen street red large two sitting standing on in with next to the"


@dataclass(frozen=True)
class Workload:
    """The sizes of a benchmark, and the folder that holds its stand-ins."""

    folder: Path
    quick: bool  # Whether to use small networks, to try the benchmark itself.
    cuda: bool
    batch_sizes: tuple[int, ...]
    steps: int  # The training steps in each of three timed windows, which follow one window to warm up.
    photos: int  # The photos that we prepare. The baseline takes at most `peer_photos` of them.
    peer_photos: int
    samples: int
    solver_steps: int
    times_compiling: bool = True  # If no figure includes compiling, the measurements can share compiled code.

    @classmethod
    def choose(cls, folder: Path, quick: bool) -> "Workload":
        cuda = default_device().type == "cuda"
        if quick:
            return cls(folder, quick, cuda, (8,), steps=3, photos=32, peer_photos=32, samples=20, solver_steps=10)
        if cuda:
            return cls(
                folder, quick, cuda, (256, 32), 20, photos=20_000, peer_photos=2000, samples=10_000, solver_steps=50
            )
        return cls(folder, quick, cuda, (4,), steps=1, photos=4, peer_photos=4, samples=2, solver_steps=10)

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.cuda else f"CPU, {torch.get_num_threads()} threads"

    @property
    def title(self) -> str:
        return f"{self.device_name}, torch {torch.__version__}{', small networks' if self.quick else ''}"

    def config(self, name: str = "coco256_icfg", **changes: Any) -> Config:
        """Load a shipped config, with the stand-ins in place of its data and encoders."""
        common = {
            "data": {"path": str(self.folder / "data"), "flip": False},  # A flip costs nothing in a step.
            "optimizer": {"decay_steps": 0},
            "encoders": {"autoencoder": str(self.folder / "vae"), "clip": str(self.folder / "clip")},
            "evaluation": {"metrics": ["fid"], "samples": self.samples, "every": 0},
            "sampler": {"steps": self.solver_steps},
            "train": {"accumulate": 1, "validate_every": 0, "preview_every": 0, "save_every": 0, "trackers": []},
        }
        small = {
            "compile": False,
            "data": {"resolution": 64},
            "model": {"width": 128, "depth": 4, "heads": 2},
            "evaluation": {"metrics": ["fd_pixels"]},
        }
        config = load_config(name, merged(common, small if self.quick else {}, changes), for_training=False)
        if "dinov2" in config.data.features:
            teacher = {"model": str(self.folder / "dinov2"), "grid": config.data.resolution // 16}
            return updated(config, {"data": {"dinov2": teacher}})
        return config

    def make_stand_ins(self) -> None:
        torch.manual_seed(0)
        self._make_encoders()
        self._make_teacher()
        self._make_photos()
        if not self.quick:
            self._make_inception()

    def _make_encoders(self) -> None:
        from diffusers import AutoencoderKL

        AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=(32, 32, 32, 32) if self.quick else (128, 256, 512, 512),
            layers_per_block=1 if self.quick else 2,
        ).save_pretrained(self.folder / "vae")
        sizes = open_clip.get_model_config("ViT-L-14-quickgelu")
        if self.quick:
            vision, text = {"image_size": 56, "width": 64, "layers": 2}, {"width": 64, "heads": 1, "layers": 2}
            sizes = merged(sizes, {"embed_dim": 64, "vision_cfg": vision, "text_cfg": text})
        clip = open_clip.CLIP(**sizes).requires_grad_(False)
        for norm, projection in ((clip.ln_final, clip.text_projection), (clip.visual.ln_post, clip.visual.proj)):
            norm.bias[0], projection[0] = 5, 1  # A direction that the towers share keeps r positive.
        (self.folder / "clip").mkdir()
        save_file(clip.state_dict(), self.folder / "clip" / "open_clip_model.safetensors")
        (self.folder / "clip" / "open_clip_config.json").write_text(json.dumps({"model_cfg": sizes}))

    def _make_teacher(self) -> None:
        """A DINOv2 of one block. A step reads only its stored tokens, which have the real size."""
        name = "vit_small_patch14_dinov2"
        network = timm.create_model(name, depth=1)
        (self.folder / "dinov2").mkdir()
        save_file(network.state_dict(), self.folder / "dinov2" / "model.safetensors")
        config = {"architecture": name, "model_args": {"depth": 1}, "pretrained_cfg": network.pretrained_cfg}
        (self.folder / "dinov2" / "config.json").write_text(json.dumps(config))

    def _make_photos(self) -> None:
        """JPEG files of COCO's size, each with five captions of its own."""
        rng = np.random.default_rng(0)
        for split, count in (("train", self.photos - 2), ("val", 2)):
            folder = self.folder / "photos" / split
            folder.mkdir(parents=True)
            for number in range(count):
                path = folder / f"{number:06d}.jpg"
                if number < 16:
                    Image.fromarray(rng.integers(256, size=(120, 160, 3), dtype=np.uint8)).resize((640, 480)).save(
                        path, quality=90
                    )
                else:
                    path.hardlink_to(folder / f"{number % 16:06d}.jpg")
                path.with_suffix(".txt").write_text(
                    "\n".join(" ".join(rng.choice(WORDS.split(), rng.integers(8, 16))) for _ in range(5))
                )

    def _make_inception(self) -> None:
        from cleanfid import inception_pytorch

        with (
            mock.patch.object(inception_pytorch, "load_state_dict_from_url"),
            mock.patch("torch.nn.Module.load_state_dict"),
        ):
            network = inception_pytorch.fid_inception_v3()
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight)
        (self.folder / "hub" / "checkpoints").mkdir(parents=True)
        torch.save(
            network.state_dict(), self.folder / "hub" / "checkpoints" / Path(inception_pytorch.FID_WEIGHTS_URL).name
        )
