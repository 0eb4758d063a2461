"""The solvers that can be chosen. Their steps are in other modules, which load on first use."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

from icfg.runtime.errors import require
from icfg.runtime.registry import Registry

if TYPE_CHECKING:  # Settings load without torch.
    from torch import Tensor

    from icfg.diffusion.denoiser import Denoiser


class Solver(Protocol):
    """Carries noise to a sample, with the predictions of a `Denoiser`."""

    @abstractmethod
    def solve(self, denoiser: "Denoiser", x: "Tensor", steps: int) -> "Tensor":
        """Return x₀, given the noise `x` at `denoiser.first_time`."""

    def check_steps(self, steps: int) -> None:
        """Raise a `UserError` if the solver cannot take this many steps."""


SOLVERS: Registry[Solver] = Registry(Solver)


@SOLVERS.register("uvit")
@dataclass(frozen=True)
class SingleStepDpmSolver(Solver):
    """U-ViT's solver: DPM-Solver++ in single steps of order 3."""

    def solve(self, denoiser: "Denoiser", x: "Tensor", steps: int) -> "Tensor":
        from icfg.diffusion.dpm_solver import solve_single_step

        return solve_single_step(denoiser, x, steps)


@SOLVERS.register("dpmpp_2m")
@dataclass(frozen=True)
class MultistepDpmSolver(Solver):
    """DPM-Solver++ 2M."""

    def solve(self, denoiser: "Denoiser", x: "Tensor", steps: int) -> "Tensor":
        from icfg.diffusion.dpm_solver import solve_multistep

        return solve_multistep(denoiser, x, steps)


@SOLVERS.register("euler", replaceable=True)
@dataclass(frozen=True)
class Euler(Solver):
    """Euler's method for the flow's ODE."""

    def solve(self, denoiser: "Denoiser", x: "Tensor", steps: int) -> "Tensor":
        from icfg.diffusion.flow_solvers import solve_euler

        return solve_euler(denoiser, x, steps)


@SOLVERS.register("heun", replaceable=True)
@dataclass(frozen=True)
class Heun(Solver):
    """Heun's method for the flow's ODE. Each step but the last makes two predictions."""

    def solve(self, denoiser: "Denoiser", x: "Tensor", steps: int) -> "Tensor":
        from icfg.diffusion.flow_solvers import solve_heun

        return solve_heun(denoiser, x, steps)


@SOLVERS.register("sde", replaceable=True)
@dataclass(frozen=True)
class EulerMaruyama(Solver):
    """The Euler–Maruyama method for the flow's SDE (Ma et al., 2024).

    Args:
        stochasticity: How much noise each step replaces. 0 is the solver euler, and 1 is the SDE of SiT and REPA.
    """

    stochasticity: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.stochasticity <= 10, f"sampler.stochasticity must lie in [0, 10], not {self.stochasticity}")

    def solve(self, denoiser: "Denoiser", x: "Tensor", steps: int) -> "Tensor":
        from icfg.diffusion.flow_solvers import solve_euler

        return solve_euler(denoiser, x, steps, self.stochasticity)


class DiffusersSolver(Solver):
    """A scheduler of diffusers, set up as Stable Diffusion sets it up."""

    scheduler: ClassVar[str]
    uses_strides: ClassVar[bool] = False

    def solve(self, denoiser: "Denoiser", x: "Tensor", steps: int) -> "Tensor":
        from icfg.diffusion.schedulers import solve_with_scheduler

        return solve_with_scheduler(self.scheduler, denoiser, x, steps)

    def check_steps(self, steps: int) -> None:
        # The stride is 1000 // steps, so 600 steps would start from pure noise at t = 600.
        require(
            not self.uses_strides or 2 <= steps <= 100 or steps in (125, 200, 250, 500),
            f"sampler.steps must be 2 to 100, 125, 200, 250 or 500 for {self.scheduler}, not {steps}",
        )


@SOLVERS.register("unipc")
@dataclass(frozen=True)
class UniPc(DiffusersSolver):
    """UniPC (Zhao et al., 2023)."""

    scheduler = "UniPCMultistepScheduler"


@SOLVERS.register("pndm")
@dataclass(frozen=True)
class Pndm(DiffusersSolver):
    """PNDM (Liu et al., 2022). It evaluates its second step twice."""

    scheduler = "PNDMScheduler"
    uses_strides = True


@SOLVERS.register("ddim")
@dataclass(frozen=True)
class Ddim(DiffusersSolver):
    """Deterministic DDIM (Song et al., 2021)."""

    scheduler = "DDIMScheduler"
    uses_strides = True
