"""`kernel_text`: what the kernel engine makes of a run."""

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.core import checks
from jaxopt_rl.engines.contract import Unsupported
from jaxopt_rl.engines.kernel import engine
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.records import Measure, Tally
from jaxopt_rl.sweeps.api import request_for
from jaxopt_rl.sweeps.cells import cells_of


def kernel_text(
    agent: Agent,
    mdp: MDP,
    *,
    form: str = "loops",
    num_episodes: int = 1000,
    measure: Measure | None = None,
    tally: Tally | None = None,
    diagnostics: bool = False,
) -> str:
    """The program that `rl.sweep` compiles for one run, on this machine's processor.

    It shows what is computed once and what in every episode, which loops are fused, and whether a
    table is updated in place. No episode is played. The text is for reading, and may change in any
    release. docs/compiler.md explains its notation.

    Args:
        agent: as in `rl.run`.
        mdp: likewise.
        form: "loops" for the scheduled loops, "graph" for the arrays before they are scheduled,
            "warps" for the loops as 16 warps of a GPU share them, or "llvm" for the LLVM IR of all
            but the setup, before LLVM optimizes it.
        num_episodes: the run's budget, which some agents' constants depend on.
        measure: as in `rl.run`.
        tally: as in `rl.run`.
        diagnostics: as in `rl.run`.

    Returns:
        The text. The loops and the graph begin with the types of their arguments: `shared` are the
        arrays of the agent and then of the MDP, `own0` is the seed, and `record0` is the regret.

    Example:
        >>> text = rl.kernel_text(rl.agents.ucbvi(), rl.envs.river_swim(horizon=20))
        >>> "in reversed(range(20)):" in text  # backward induction
        True
    """
    form = checks.choice("form", form, ("loops", "graph", "llvm", "warps"))
    request = request_for(
        {"agent": agent},
        {"mdp": mdp},
        seeds=1,
        num_episodes=num_episodes,
        measure=measure,
        tally=tally,
        diagnostics=diagnostics,
    )
    (cell,) = cells_of(request, None)
    try:
        return engine.listing(cell.program(0).process, cell.shared, form)
    except Unsupported as error:
        raise ValueError(f"This run has no kernel: that engine cannot compile {error}.") from None
