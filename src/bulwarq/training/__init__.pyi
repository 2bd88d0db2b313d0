from .collapse import check_learned as check_learned
from .loop import train as train
from .objective import Objective as Objective
from .objective import Penalty as Penalty
from .optimizers import Adam as Adam
