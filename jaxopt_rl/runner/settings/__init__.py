"""The settings in which an agent may run. Each is one file, and `setting_of` picks among them."""

from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.settings.base import Setting
from jaxopt_rl.runner.settings.constrained import Constrained
from jaxopt_rl.runner.settings.continuing import Continuing
from jaxopt_rl.runner.settings.episodic import Episodic


def setting_of(mdp: MDP) -> type[Setting]:
    if mdp.is_continuing:
        return Continuing
    return Episodic if mdp.costs is None else Constrained
