"""The settings in which an agent may run. Each is one file, and `setting_of` picks among them."""

from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.settings.base import Setting
from jaxopt_rl.runner.settings.constrained import Constrained
from jaxopt_rl.runner.settings.continuing import Continuing
from jaxopt_rl.runner.settings.episodic import Episodic
from jaxopt_rl.runner.settings.simulated import Simulated
from jaxopt_rl.simulators.base import Simulator


def setting_of(mdp: MDP | Simulator) -> type[Setting]:
    if isinstance(mdp, Simulator):
        return Simulated
    if mdp.is_continuing:
        return Continuing
    return Episodic if mdp.costs is None else Constrained
