import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.transforms import functional

from icfg.evaluation.extractors import ResNetStage
from icfg.runtime.errors import UserError


@torch.no_grad()
def test_the_features_are_the_mean_of_the_third_stage_on_pillows_resizing(tmp_path, dinov2):
    torch.manual_seed(0)
    network = timm.create_model("resnet18").eval()
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": network.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    image = torch.randint(256, (3, 32, 32), dtype=torch.uint8)
    resized = functional.resize(functional.to_pil_image(image), 128, functional.InterpolationMode.BICUBIC)
    pixels = functional.normalize(
        functional.to_tensor(resized), timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    )
    seen = []
    network.layer3.register_forward_hook(lambda module, inputs, output: seen.append(output.mean(dim=(2, 3))))
    network(pixels[None])
    torch.testing.assert_close(ResNetStage(str(tmp_path)).eval()(image[None]), seen[0])
    with pytest.raises(UserError, match="not a ResNet"):
        ResNetStage(dinov2)
