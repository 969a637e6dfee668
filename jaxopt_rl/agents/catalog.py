"""The built-in agents by name, and the settings that each serves."""

import inspect
import typing

from jaxopt_rl import agents
from jaxopt_rl.agents.base import Agent, unwrapped
from jaxopt_rl.agents.tabular.constrained import DOPE, OptCMDP


def _kind(name: str) -> type[Agent]:
    """Of what the function returns, the class that is not `Epochs`."""
    returned = inspect.signature(getattr(agents, name)).return_annotation
    return (typing.get_args(returned) or [returned])[0]


KINDS = {name: _kind(name) for name in agents.__all__}


def name_of(agent: Agent) -> str:
    """As a user would know it: by its one function in `rl.agents`, or else by its class."""
    agent = unwrapped(agent)
    names = [name for name, kind in KINDS.items() if kind is type(agent)]
    return names[0] if len(names) == 1 else type(agent).__name__


def settings_of(name: str) -> list[str]:
    """The questions that a built-in agent is made for."""
    kind = KINDS[name]
    if kind in (OptCMDP, DOPE):
        return ["constraint"]
    if kind.recommend is not Agent.recommend:
        return ["offline" if name == "offline" else "best policy"]
    return ["regret"] if kind.continuing is Agent.continuing else ["regret", "average reward"]


def serving(setting: str) -> str:
    """The built-in agents that are made for a setting, for a message."""
    return ", ".join(name for name in KINDS if setting in settings_of(name))
