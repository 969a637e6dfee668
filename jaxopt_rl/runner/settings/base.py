"""What a setting is: how a plan is played, and what is summed over the episodes."""

from typing import Any, ClassVar, NamedTuple, Self

from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent

Sums = dict[str, Float[Array, ""]]


class Played(NamedTuple):
    carry: Any  # for the next episode
    trajectory: Any  # with rewards mapped to [0, 1]
    fault: Int[Array, ""]  # the number of a cause in `faults`, or 0
    sums: Sums  # this episode's terms


class Setting(struct.PyTreeNode):
    """The world's side of a run. Each of its `sums` is declared in `runner.variables`."""

    name: ClassVar[str]

    @classmethod
    def create(cls, agent: Agent, mdp: Any, budget: int) -> Self:
        raise NotImplementedError

    @classmethod
    def agent_for(cls, agent: Agent, mdp: Any) -> Agent:
        """The agent that runs in this one's place. One that has no meaning here is refused."""
        return agent

    @classmethod
    def check(cls, agent: Agent, mdp: Any, budget: int) -> None:
        """Refuse a run whose numbers would mislead. It is called on the host, with concrete values.

        A traced run cannot be refused, so `create` gives it NaN sums instead.
        """

    @classmethod
    def fixed(cls, mdp: Any) -> dict[str, Array]:
        """What the sums are measured against, which a resumed run must keep."""
        return {}

    @property
    def sums(self) -> tuple[str, ...]:
        """The names of what `play` sums. The first is the run's score."""
        return ("regret",)

    def start(self, key: Array) -> Any:
        """The carry before the first episode."""
        return None

    def resumed(self, carry: Any) -> Any:
        """The carry for going on from an earlier call, perhaps in a world that has changed."""
        return carry

    def checked(self, agent: Agent, plan: Any) -> Any:
        """The agent's plan as `play` takes it. One of another type or shape is refused."""
        raise NotImplementedError

    def play(self, key: Array, carry: Any, plan: Any) -> Played:
        raise NotImplementedError
