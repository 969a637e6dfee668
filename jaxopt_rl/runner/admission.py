"""Whether an agent may run in an environment, and what a user should know before it does."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxopt_rl.agents.base import Agent, Demanding
from jaxopt_rl.core import checks
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.settings import setting_of
from jaxopt_rl.simulators.base import Simulator, check_simulator


def check_agent(agent: Any) -> Agent:
    if not isinstance(agent, Agent):
        raise ValueError(f"An agent must be an rl.Agent, such as rl.agents.ucbvi(), not {agent!r}.")
    checks.leaves_are_numbers(agent)
    return agent


def check_mdp(mdp: Any) -> Any:
    """One MDP, or a simulator."""
    if isinstance(mdp, Simulator):
        return check_simulator(mdp)
    if not isinstance(mdp, MDP):
        raise ValueError(
            f"An MDP must be an rl.MDP, such as rl.envs.river_swim(), or an rl.Simulator, "
            f"not {mdp!r}."
        )
    if np.ndim(mdp.initial) != 1:
        raise ValueError("This is a stack of MDPs: map `run` over it with jax.vmap.")
    return mdp


def agent_for(agent: Agent, mdp: MDP) -> Agent:
    """The agent that runs in the MDP's setting. One that has no meaning there is refused."""
    return check_agent(setting_of(mdp).agent_for(agent, mdp))


def _caveats(agent: Agent, mdp: MDP, budget: int) -> list[str]:
    """Refuse a run that cannot give right numbers. Of any other, what a user should know."""
    agent = agent_for(agent, mdp)
    if checks.traced(mdp):
        return []
    with jax.ensure_compile_time_eval():
        setting_of(mdp).check(agent, mdp, budget)
        if checks.traced(agent):
            return []
        if isinstance(agent, Demanding):
            agent.check(mdp, budget)
        return agent.caveats(mdp)


def admit(agent: Agent, mdps: Iterable[MDP], budget: int) -> None:
    """Check the agent in each MDP, and warn of its caveats in the first that has any."""
    for caveat in next(filter(None, [_caveats(agent, mdp, budget) for mdp in mdps]), []):
        warnings.warn(caveat, stacklevel=3)
