"""The backbone and the loss terms as one module, which is compiled and distributed as a whole."""

from typing import NamedTuple

from torch import Tensor, nn

from icfg.diffusion.process import NoiseLevel, Process
from icfg.models.backbone import Backbone
from icfg.runtime.errors import require
from icfg.runtime.seeding import seeded
from icfg.training.loss_config import LossConfig, LossContext
from icfg.training.loss_terms import LossInputs, LossTerm


class TrainingExamples(NamedTuple):
    """A micro-batch that is ready for the backbone. `LossInputs` describes the fields."""

    x0: Tensor
    noise: Tensor
    level: NoiseLevel
    text_states: Tensor
    r: Tensor
    beta: Tensor
    features: dict[str, Tensor]
    step: Tensor


class Objective(nn.Module):
    """Lines 8 and 9 of Algorithm 1, with any further loss terms."""

    def __init__(
        self,
        backbone: Backbone,
        process: Process,
        loss: LossConfig,
        feature_shapes: dict[str, tuple[int, ...]],
        seed: int,
    ) -> None:
        super().__init__()
        self.backbone, self.process = backbone, process
        self.terms = nn.ModuleDict()
        context = LossContext(backbone, process, feature_shapes)
        with seeded(seed + 2**31):  # The backbone's weights were drawn from `seed` itself.
            for name, config in loss.entries("terms").items():
                self.terms[name] = config.build(context)
                require(isinstance(self.terms[name], LossTerm), f"the loss term {name} must inherit from LossTerm")
        wanted = any(term.reads_hidden_states for term in self.terms.values())
        self._collects_hidden_states = wanted and backbone.gives_hidden_states()

    def forward(self, examples: TrainingExamples) -> dict[str, dict[str, Tensor]]:
        """Return each term's loss and statistics, by the name of the term."""
        x0, noise, level, text_states = examples.x0, examples.noise, examples.level, examples.text_states
        x_t = self.process.add_noise(x0, noise, level)
        hidden_states: list[Tensor] = []
        if self._collects_hidden_states:
            output = self.backbone(x_t, level.t, text_states, hidden_states)
        else:
            output = self.backbone(x_t, level.t, text_states)
        require(output.shape == x_t.shape, "the backbone's output must have the shape of the latents")
        inputs = LossInputs(
            x0=x0,
            noise=noise,
            level=level,
            x_t=x_t,
            text_states=text_states,
            r=examples.r,
            beta=examples.beta,
            features=examples.features,
            step=examples.step,
            target=self.process.target(x0, noise, level),
            output=output,
            hidden_states=hidden_states,
            backbone=self.backbone,
        )
        results = {}
        for name, term in self.terms.items():
            result = term(inputs)
            values = result if isinstance(result, dict) else {"loss": result}
            are_tensors = all(isinstance(value, Tensor) for value in values.values())
            require(are_tensors, "a loss term must give its loss and its statistics as tensors")
            results[name] = {key: value if key == "loss" else value.detach() for key, value in values.items()}
        return results

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """Return the weights that are trained, by the names under which the optimizer's state is stored."""
        weights = dict(self.backbone.named_parameters()) | dict(self.terms.named_parameters(prefix="loss-terms"))
        return {name: weight for name, weight in weights.items() if weight.requires_grad}

    def terms_state(self) -> dict[str, Tensor]:
        """Return the loss terms' weights and buffers, without frozen weights such as a teacher's."""
        frozen = {
            name for name, weight in self.terms.named_parameters(remove_duplicate=False) if not weight.requires_grad
        }
        return {name: tensor for name, tensor in self.terms.state_dict().items() if name not in frozen}

    def load_terms_state(self, state: dict[str, Tensor]) -> None:
        expected = {name: tensor.shape for name, tensor in self.terms_state().items()}
        given = {name: tensor.shape for name, tensor in state.items()}
        require(
            expected == given,
            "the loss terms have other weights than when the run was saved; restore their code and their sizes",
        )
        self.terms.load_state_dict(state, strict=False)
