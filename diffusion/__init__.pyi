from .config import SamplerConfig as SamplerConfig
from .guidance import Guidance as Guidance
from .policy import PolicyConfig as PolicyConfig
from .solvers import solve as solve
