"""Counting the floating-point operations of matrix products, convolutions and attention, on one example."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from icfg.datasets.features import Feature
from icfg.models.registry import InputShapes
from icfg.storage.model_config import ModelConfig
from icfg.training.loss_config import LossConfig
from icfg.training.muon import Muon
from icfg.training.objective import Objective, TrainingExamples
from icfg.training.sections import OptimizerConfig


@contextmanager
def _counting() -> Iterator[FlopCounterMode]:
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):  # The CPU's fused kernel goes uncounted.
        yield counter


def forward_operations(model: ModelConfig, shapes: InputShapes) -> int:
    """Count one network evaluation for one image."""
    network = model.backbone_config.build(shapes)
    with _counting() as counter:
        network(torch.zeros(1, *shapes.latent), torch.ones(1), torch.zeros(1, shapes.text_tokens, shapes.text_width))
    return counter.get_total_flops()


def feature_operations(feature: Feature, resolution: int) -> int:
    """Count the extraction of a per-image feature for one image."""
    extract = feature.load()
    if isinstance(extract, torch.nn.Module):
        extract.eval().requires_grad_(False)
    with _counting() as counter:
        extract(torch.zeros(1, 3, resolution, resolution, dtype=torch.uint8))
    return counter.get_total_flops()


def step_operations(
    model: ModelConfig,
    loss: LossConfig,
    optimizer: OptimizerConfig,
    batch_size: int,
    shapes: InputShapes,
    feature_shapes: dict[str, tuple[int, ...]] | None = None,
) -> int:
    """Count one training step: the backbone, the loss terms and Muon, but not the frozen text encoder."""
    objective = Objective(model.backbone_config.build(shapes), model.process, loss, feature_shapes or {}, seed=0)
    size = 2  # Batch statistics need two examples.
    ones = torch.ones(size)
    examples = TrainingExamples(
        x0=torch.zeros(size, *shapes.latent),
        noise=torch.zeros(size, *shapes.latent),
        level=model.process.noise_level(ones),
        text_states=torch.zeros(size, shapes.text_tokens, shapes.text_width),
        r=ones,
        beta=ones,
        features={name: torch.zeros(size, *shape).half() for name, shape in (feature_shapes or {}).items()},
        step=torch.tensor(1),
    )
    with _counting() as passes:
        torch.stack([values["loss"].sum() for values in objective(examples).values()]).sum().backward()
    with torch.device("meta"), _counting() as updates:
        if optimizer.name == "muon":
            weights = {name: torch.empty(weight.shape) for name, weight in objective.trainable_weights().items()}
            Muon(weights, objective.backbone.muon_matrices()).step(0.0, 0.0, torch.ones(()), torch.zeros(()))
    return passes.get_total_flops() // size * batch_size + updates.get_total_flops()
