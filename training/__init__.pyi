from .config import Config as Config
from .config_files import load_config as load_config
from .launch import train as train
from .loss_config import LOSS_TERMS as LOSS_TERMS
from .loss_config import LossContext as LossContext
from .loss_config import LossTermConfig as LossTermConfig
from .loss_terms import LossInputs as LossInputs
from .loss_terms import LossTerm as LossTerm
