from .adversarial import Adversarial as Adversarial
from .adversarial import Trades as Trades
from .certified_training import Certified as Certified
from .lipschitz import Lipschitz as Lipschitz
from .noise import GaussianNoise as GaussianNoise
