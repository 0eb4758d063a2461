"""One step of Algorithm 1. Nothing here makes the host wait for the device."""

from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from icfg.datasets.loader import Batch, batches, part
from icfg.models.backbone import clone_trainable
from icfg.runtime import processes
from icfg.runtime.errors import require, warn_for_all
from icfg.runtime.precision import training_dtype
from icfg.runtime.seeding import seed_torch
from icfg.storage.checkpoint import Checkpoint, Tensors
from icfg.storage.weight_names import POWER_AVERAGES
from icfg.training.activation_checkpointing import require_checkpointing_support
from icfg.training.ema import Ema
from icfg.training.examples import ExampleMaker
from icfg.training.objective import Objective, TrainingExamples
from icfg.training.optimizer import Optimizer
from icfg.training.sections import EmaConfig, OptimizerConfig, TrainConfig

Statistics = dict[str, Tensor]  # Scalars by name. The log shows the mean of each, after a sum over the processes.
PLAIN_MICRO_BATCH = 4  # The uncompiled step runs in small pieces, because the compiled one keeps its memory.


class TrainStep:
    """Trains an objective, and keeps its optimizer and EMA. Every rank must make one, and call it for every step."""

    def __init__(
        self,
        objective: Objective,
        maker: ExampleMaker,
        accelerator: Accelerator,
        train: TrainConfig,
        optimizer: OptimizerConfig,
        ema: EmaConfig,
        seed: int,
    ) -> None:
        self.device = accelerator.device
        self.dtype = training_dtype(train.precision, self.device)
        self.objective, self.maker = objective.to(self.device), maker
        self.network = objective.backbone.train()
        if train.activation_checkpointing:
            with self.autocast():
                require_checkpointing_support(self.network, self.device)
            self.network.enable_activation_checkpointing()
        self.ema = Ema(ema, self.network)
        weights = objective.trainable_weights()
        self.weights = list(weights.values())
        muon_matrices = self.network.muon_matrices() if optimizer.name == "muon" else None
        self._optimizer = Optimizer(optimizer, weights, muon_matrices, scale_loss=self.dtype == torch.float16)
        self.micro_batches = train.accumulate or 1  # The number in each step, in this process.
        self.compiled = False
        self._accelerator, self._batch_size, self._seed = accelerator, train.batch_size, seed
        self.lr_at = partial(optimizer.lr_at, last_step=train.steps)
        self._forward: nn.Module = objective
        self._warned_of: set[str] = set()

    def prepare(self, compile: bool, example: Batch) -> None:
        """Compile the objective if asked, and distribute it over the processes. Call this before the first step."""
        if self._accelerator.num_processes > 1:
            unused = processes.all_ranks_gather(lambda: self._has_unused_weights(example))
            self._accelerator.ddp_handler.find_unused_parameters = any(unused)
        # The compiled form is a separate object, so the plain one serves other shapes and keeps its parameter names.
        if compile:
            torch._dynamo.config.optimize_ddp = False  # It would cut the CUDA graph at every gradient bucket.
            torch._functorch.config.backward_pass_autocast = "off"  # Or it rounds the fp32 output layers' gradients.
            self.maker.compile()
            self._forward = torch.compile(self.objective, mode="reduce-overhead", dynamic=False)  # type: ignore[assignment]
        self.compiled = compile
        self._forward = self._accelerator.prepare_model(self._forward)

    def __call__(self, step: int, batch: Batch) -> Statistics:
        """Learn from this process's part of a batch. Whatever is in the result reaches the log."""
        seed_torch(self.device, self._seed, step, self._accelerator.process_index)  # For dropout.
        beta, bounded = self.maker.scales(batch)
        statistics = self._set_gradient(step, batch, beta, exchange=True)
        grad_norm, skipped = self._optimizer.step(self.lr_at(step))
        self.ema.update(step)

        ranks = self._accelerator.num_processes
        statistics |= {"grad_norm": grad_norm / ranks, "skipped": skipped / ranks}
        sums = torch.stack([beta > 0, beta, beta.square(), bounded]).sum(dim=1) / self._batch_size
        return statistics | dict(zip(("shown", "beta", "beta_squared", "bounded"), sums, strict=True))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _set_gradient(self, step: int, batch: Batch, beta: Tensor, exchange: bool) -> Statistics:
        """Compute the gradient in micro-batches. With `exchange`, it is averaged over the processes."""
        for weight in self.weights:
            # A CUDA graph's next replay overwrites the gradients it returned, so a sum needs its own memory.
            weight.grad = torch.zeros_like(weight) if self.compiled and self.micro_batches > 1 else None
        totals: Statistics = defaultdict(lambda: beta.new_zeros(()))
        for index in range(self.micro_batches):
            rows = part(range(len(beta)), index, self.micro_batches)
            if self.compiled:
                torch.compiler.cudagraph_mark_step_begin()
            is_last = index + 1 == self.micro_batches
            with nullcontext() if exchange and is_last else self._accelerator.no_sync(self._forward):
                examples = self.maker.for_training(step, batch.rows(rows), beta[rows.start : rows.stop])
                for name, share in self._backward(self._forward, examples).items():
                    totals[name] += share
        return dict(totals)

    def _backward(self, objective: nn.Module, examples: TrainingExamples) -> Statistics:
        """Add the gradient of a micro-batch to the weights'. Returns its share of each of the step's means."""
        with self.autocast():
            results = objective(examples)
        size, losses, statistics = len(examples.x0), {}, {}
        for term, values in results.items():
            require("loss" in values, f'the loss term {term} must return a tensor, or a dictionary with "loss" in it')
            for key, value in values.items():
                require(
                    value.shape in ((), (size,)),
                    f"the loss term {term} must give one {key} for each example, not the shape {tuple(value.shape)}",
                )
                share = value.float().expand(size).sum() / self._batch_size
                if key == "loss":
                    losses[f"loss_{term}"] = share
                    if not share.requires_grad and term not in self._warned_of:
                        self._warned_of.add(term)
                        warn_for_all(f"the loss term {term} has no gradient, so it trains nothing")
                else:
                    statistics[f"{term}_{key}"] = share
        first, *others = losses.values()
        loss = sum(others, start=first)
        # DDP averages over the processes, but their parts of the batch may differ in size.
        self._optimizer.scale(loss * self._accelerator.num_processes).backward()
        shares = {"loss": loss, **(losses if others else {}), **statistics}
        return {name: share.detach() for name, share in shares.items()}

    def _has_unused_weights(self, example: Batch) -> bool:
        """Tell whether some weight gets no gradient. DDP must be told, and is slower then."""
        copy = clone_trainable(self.objective)
        self.add_plain_gradient(1, example, copy)
        return any(weight.grad is None for weight in copy.trainable_weights().values())

    def add_plain_gradient(self, step: int, batch: Batch, objective: Objective | None = None) -> Tensor:
        """Run one micro-batch through the uncompiled step, in this process alone. Returns its share of the loss."""
        beta, _ = self.maker.scales(batch)
        examples = self.maker.for_training(step, batch, beta, plain=True)
        return self._backward(objective or self.objective, examples)["loss"]

    def draws_random_numbers(self, batch: Batch) -> bool:
        """Tell whether the loss depends on torch's generator, as it does with dropout."""

        def state() -> Tensor:
            return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()

        before = state()
        self.add_plain_gradient(1, batch.rows(range(min(PLAIN_MICRO_BATCH, len(batch.r)))))
        return not before.equal(state())

    def compiled_and_plain(self, step: int, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """Return the loss and the gradient of `batch` as the step computes them, and as the plain objective does."""

        def outcome(loss: Tensor) -> list[Tensor]:
            gradient = torch.cat([_gradient_or_zeros(weight).flatten() for weight in self.weights])
            self.objective.zero_grad()
            return [loss, gradient]

        self._optimizer.lower_loss_scale()  # It may be close to overflowing, which would look like a difference.
        beta, _ = self.maker.scales(batch)
        compiled = outcome(self._set_gradient(step, batch, beta, exchange=False)["loss"])
        shares = [self.add_plain_gradient(step, batch.rows(rows)) for rows in batches(len(beta), PLAIN_MICRO_BATCH)]
        return compiled, outcome(torch.stack(shares).sum())

    def tensors(self) -> dict[str, Tensors]:
        """Return all the state, by the name of its file in a checkpoint."""
        tensors = {
            "model": self.network.state_dict(),
            "ema": self.ema.network.state_dict(),
            "optimizer": self._optimizer.state(),
        }
        if terms_state := self.objective.terms_state():
            tensors["loss"] = terms_state
        if power_averages := self.ema.power_averages():
            tensors[POWER_AVERAGES] = power_averages
        return tensors

    def restore(self, checkpoint: Checkpoint, is_branch: bool = False) -> None:
        """Take over a checkpoint's state. In a branch, a loss term that the checkpoint lacks starts anew."""
        self.network.load_state_dict(checkpoint.load("model"))
        self.ema.network.load_state_dict(checkpoint.load("ema"))
        if self.ema.config.widths:
            self.ema.restore_power_averages(checkpoint.load(POWER_AVERAGES))
        if own := self.objective.terms_state():
            stored = checkpoint.load("loss") if "loss" in checkpoint.checksums else {}
            if is_branch:
                stored = {name: stored.get(name, tensor) for name, tensor in own.items()}
            self.objective.load_terms_state(stored)
        self._optimizer.restore(checkpoint.load("optimizer"))


def _gradient_or_zeros(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad
