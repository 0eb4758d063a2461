"""The networks of Stable Diffusion 1.x and 2.x, from a diffusers folder or hub name."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from icfg.models.backbone import Backbone
from icfg.models.hub import fingerprint, locate
from icfg.models.pretrained import load_pretrained, weight_files
from icfg.models.registry import InputShapes
from icfg.models.stable_diffusion_config import StableDiffusionConfig, require_extra
from icfg.models.text_encoder import TextEncoder
from icfg.runtime.errors import require
from icfg.runtime.files import digest

_UNET, _TEXT = "unet/diffusion_pytorch_model", "text_encoder/model"


def fingerprint_of(name: str) -> str:
    """Return one fingerprint for the text encoder and the U-Net, which only work together."""
    return digest([fingerprint(*weight_files(name, weights)) for weights in (_TEXT, _UNET)])


def _tokenizer_folder(name: str) -> Path:
    """Return a folder with the tokenizer's files. Given a hub name, transformers would go online for cached ones."""
    if Path(name).is_dir():
        return Path(name, "tokenizer")
    # Before version 5, transformers saved the padding token and the vocabulary in files of their own.
    locate(name, "tokenizer/special_tokens_map.json", "tokenizer/tokenizer.json")
    if locate(name, "tokenizer/vocab.json", "tokenizer/tokenizer.json").name == "vocab.json":
        locate(name, "tokenizer/merges.txt")
    return locate(name, "tokenizer/tokenizer_config.json").parent


class StableText(TextEncoder):
    """Stable Diffusion's own tokenizer and text encoder."""

    def __init__(self, name: str) -> None:
        super().__init__()
        require_extra()
        from transformers import CLIPTextModel, CLIPTokenizer

        self.fingerprint = fingerprint_of(name)
        self._tokenizer = CLIPTokenizer.from_pretrained(_tokenizer_folder(name))
        self.end_token, self.pad_token = self._tokenizer.eos_token_id, self._tokenizer.pad_token_id
        self.tower = load_pretrained(CLIPTextModel, name, _TEXT)
        fits = len(self._tokenizer.all_special_ids) < len(self._tokenizer) <= self.tower.config.vocab_size
        require(fits, f"the tokenizer of {name} lacks its vocabulary, or has more tokens than the text encoder")
        self.width = self.tower.config.hidden_size
        self.eval().requires_grad_(False)

    def tokenize(self, text: str) -> list[int]:
        escaped = text.replace("|>", "| >")  # Start and end tokens that the user typed stay text.
        return self._tokenizer(escaped, verbose=False).input_ids

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tower(tokens)[0]

    def frozen_matrices(self) -> Iterable[nn.Parameter]:
        return _frozen_matrices(self)


class _InFloat32(nn.Sequential):
    """Runs the output layer in float32, because guidance amplifies its rounding."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class StableUnet(Backbone):
    """The frozen U-Net, with LoRA on its attention. Its state is the adapter alone, under diffusers' names."""

    def __init__(self, config: StableDiffusionConfig, shapes: InputShapes, with_adapter: bool) -> None:
        super().__init__(shapes)
        from diffusers import UNet2DConditionModel
        from peft import LoraConfig

        self.config = config
        self.unet = load_pretrained(UNet2DConditionModel, config.name, _UNET).requires_grad_(False)
        if with_adapter:
            rank, layers = config.lora_rank, ["to_q", "to_k", "to_v", "to_out.0"]
            adapter = LoraConfig(r=rank, lora_alpha=rank, init_lora_weights="gaussian", target_modules=layers)
            self.unet.add_adapter(adapter)
        self.unet.conv_out = _InFloat32(self.unet.conv_out)
        kept = ("prediction_type", "timestep_spacing", "set_alpha_to_one")
        self._scheduler_options = {key: value for key, value in config.scheduler().items() if key in kept}

    def forward(self, x: Tensor, t: Tensor, text_states: Tensor, hidden_states: list[Tensor] | None = None) -> Tensor:
        return self.unet(x, t - 1, text_states, return_dict=False)[0]  # diffusers counts time from 0.

    def enable_activation_checkpointing(self) -> None:
        self.unet.enable_gradient_checkpointing()

    def frozen_matrices(self) -> Iterable[nn.Parameter]:
        return _frozen_matrices(self)

    def scheduler_options(self) -> Mapping[str, object]:
        return self._scheduler_options

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        adapter = {name: weight.detach() for name, weight in self.named_parameters() if ".lora_" in name}
        return {name.replace(".default.", "."): weight for name, weight in adapter.items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *_: Any, **__: Any) -> None:
        own = self.state_dict()
        expected = {name: weight.shape for name, weight in own.items()}
        given = {name: weight.shape for name, weight in state_dict.items()}
        require(expected == given, f"this adapter does not fit {self.config.name}")
        for name, weight in own.items():
            weight.copy_(state_dict[name])


def _frozen_matrices(network: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the weights of the linear and convolutional layers, except for the adapter and the output layer."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and "lora_" not in name and "conv_out" not in name:
            yield from layer.parameters()
