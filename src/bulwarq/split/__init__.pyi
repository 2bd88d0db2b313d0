from .base import SplitModel as SplitModel
from .builders import build_sealed as build_sealed
from .builders import build_stiq as build_stiq
from .sealed import Sealed as Sealed
from .stiq import Stiq as Stiq
from .training import fit_sealed as fit_sealed
from .training import fit_stiq as fit_stiq
from .training import train_split as train_split
