"""When a linear agent is quicker one run at a time than with a run in each lane of a vector."""

import math
from typing import Any

from jaxopt_rl.agents.base import Agent, unwrapped
from jaxopt_rl.agents.linear.eleanor import Eleanor
from jaxopt_rl.agents.linear.lsvi_phe import LSVIPHE
from jaxopt_rl.agents.linear.lsvi_ucb import LSVIUCB
from jaxopt_rl.simulators.base import Simulator

_LARGE = 96  # features, from which a vector's matrices outgrow the cache, and library products win


def has_large_matrices(agent: Agent, model: Any) -> bool:
    if not isinstance(unwrapped(agent), LSVIUCB | LSVIPHE | Eleanor):
        return False
    if isinstance(model, Simulator):
        return model.spec(1).feature_shape[-1] >= _LARGE
    *rows, dim = (model.num_states,) * 2 if model.features is None else model.features.shape
    return min(math.prod(rows), dim) >= _LARGE
