"""`run`: one agent in one MDP, as a pure function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent
from jaxopt_rl.agents.slots import check_layout
from jaxopt_rl.core import checks
from jaxopt_rl.core.branches import reversible
from jaxopt_rl.core.derivatives import differentiated_as
from jaxopt_rl.engines.xla.lanes import runs_last
from jaxopt_rl.engines.xla.meshes import on_any_mesh
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.runner.admission import admit, agent_for, check_agent, check_mdp
from jaxopt_rl.runner.diagnostics import Diagnostics
from jaxopt_rl.runner.episodes import learner
from jaxopt_rl.runner.records import Measure, Progress, Record, Tally, check_measure, play
from jaxopt_rl.runner.schedule import Records, check_length, schedule
from jaxopt_rl.runner.settings import setting_of


def _curve(name: str) -> Any:
    return property(lambda result: result.curves.get(name))


class Result(struct.PyTreeNode):
    """What `rl.run` returns. R counts the records, and a curve that does not apply is None.

    Attributes:
        episodes: those recorded, counted from 1.
        regret: cumulative and exact, in the MDP's reward units. It is NaN from a broken policy on.
            Under a constraint it may be negative. In a continuing MDP it sums the bias gaps.
            In a simulator it comes from sampled returns, and needs an `optimal_value`.
        returns: in a simulator, the sum of all rewards so far, in its own units.
        state: the agent's, after the last episode.
        diagnostics: the terms of the regret bound, if they were asked for.
        measures: for each name that the measure or the tally returned, an array [R, ...].
        simple_regret: if the agent recommends a policy, its exact `V* - V^policy`.
        error_bound: the agent's own bound on that, also in the MDP's reward units.
        violation: under a constraint, the exact sum of `max(0, cost - limit)`.
        net_violation: the sum of `cost - limit`, in which cheap episodes make up for costly ones.
        curves: all of the curves that apply, by name.
        schedule: `episodes`, as Python's numbers.
        budget: the K in the agent's widths.
    """

    episodes: Int[Array, " R"]
    curves: dict[str, Float[Array, " R"]]
    diagnostics: Diagnostics | None
    measures: dict[str, Array]
    state: Any
    progress: Progress  # without the agent's state; `resume` goes on from it
    fixed: dict[str, Array]  # the setting's
    setting: str = struct.field(pytree_node=False)
    schedule: tuple[int, ...] = struct.field(pytree_node=False)
    budget: int = struct.field(pytree_node=False)

    regret = _curve("regret")
    returns = _curve("returns")
    simple_regret = _curve("simple_regret")
    error_bound = _curve("error_bound")
    violation = _curve("violation")
    net_violation = _curve("net_violation")


@on_any_mesh
def run(
    key: Array,
    agent: Agent,
    mdp: MDP,
    *,
    num_episodes: int,
    records: Records = 200,
    budget: int | None = None,
    resume: Result | None = None,
    diagnostics: bool = False,
    measure: Measure | None = None,
    tally: Tally | None = None,
) -> Result:
    """Let `agent` learn in `mdp`, and evaluate the policy of every episode exactly.

    It is pure JAX: it composes with `jit`, and with `vmap` over keys, over an agent's numbers and
    over stacked MDPs, on any mesh. Memory does not grow with the episodes. A policy that is no
    distribution over the available actions, or that came from NaN Q-values, makes the regret NaN
    from then on; `rl.learner` and `rl.sweep` tell why.

    `grad` holds the sampled states and actions fixed. It leaves out how a number changes which
    paths are drawn, so it is not the gradient of the expected regret.

    Args:
        key: the run's. Seed i of a sweep is `jax.random.key(i)`.
        agent: any `rl.Agent`.
        mdp: one MDP, or an `rl.Simulator`, in which regret comes from sampled returns.
        num_episodes: counted from the start, also with `resume`. A run has under 2^31 steps.
            In a continuing MDP, an episode is one step.
        records: how many episodes to record, spread evenly over the budget; or which ones,
            counted from 1. The last is always `num_episodes`.
        budget: the K in the agent's widths, and the most episodes that the run can ever have. By
            default `num_episodes`, or that of `resume`.
        resume: an earlier result of the same key, agent and MDP. The run goes on from there, and
            returns what an uninterrupted run would. To go on in another MDP, see `rl.align_mdps`.
        diagnostics: also record the terms of the regret bound. This changes no other result.
        measure: `measure(state, mdp, *, plan, episode)` returns a dict of numbers or small arrays,
            which are kept at each record. It gets the keywords that it names: `episode` counts the
            episodes played, and `plan` is what the agent would play next.
        tally: `tally(outcome, mdp)` returns such a dict for every episode, and its sums are kept
            among the measures. An outcome is as from `rl.learner`, with rewards mapped to [0, 1].

    Returns:
        A record with `episodes`, `regret`, `state`, `diagnostics` and `measures`.

    Example:
        >>> def steps(state, mdp):
        ...     return {"steps": state.visits.sum()}
        >>> given = jax.random.key(0), rl.agents.ucbvi(), rl.envs.river_swim(horizon=5)
        >>> print(rl.run(*given, num_episodes=10, records=2, measure=steps).measures["steps"])
        [25. 50.]
    """
    agent, mdp, measure = check_agent(agent), check_mdp(mdp), check_measure(measure)
    tally = check_measure(tally, "tally")
    _check_key(key)
    diagnostics = checks.flag("diagnostics", diagnostics)
    if resume is not None and budget is None:
        budget = resume.budget
    num_episodes, budget = check_length(num_episodes, budget, mdp.horizon)
    episodes = schedule(records, num_episodes, budget)
    admit(agent, [mdp], budget)
    setting, progress, done = setting_of(mdp), None, 0
    if resume is not None:
        _check_resume(resume, episodes, budget, diagnostics, setting.name)
        foreign = check_layout(resume.state, agent_for(agent, mdp).init(key, mdp.spec(budget)))
        progress, done = resume.progress.replace(state=resume.state), resume.schedule[-1]
        progress = progress.breaking(foreign | _changed(resume.fixed, setting.fixed(mdp)))
    edges = np.insert(episodes[episodes > done], 0, done)
    leaves, structure = jax.tree.flatten((key, agent, mdp, progress))
    static = budget, diagnostics, measure, tally
    longest = int(np.diff(edges).max(initial=0))
    progress, new = differentiated_as(
        lambda *leaves: _run(*jax.tree.unflatten(structure, leaves), edges, *static, longest),
        lambda *leaves: _run(*jax.tree.unflatten(structure, leaves), edges, *static, None),
    )(*leaves)
    if resume is not None:
        new = _joined(resume, new, episodes)
    return Result(
        episodes=jnp.asarray(episodes),
        curves=new.curves,
        diagnostics=new.diagnostics,
        measures=new.measures,
        state=progress.state,
        progress=progress.replace(state=None),
        fixed=setting.fixed(mdp),
        setting=setting.name,
        schedule=tuple(episodes.tolist()),
        budget=budget,
    )


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8, 9))
def _run(
    key: Array,
    agent: Agent,
    mdp: MDP,
    progress: Progress | None,
    edges: Array,
    budget: int,
    diagnostics: bool,
    measure: Measure | None,
    tally: Tally | None,
    longest: int | None,
) -> tuple[Progress, Record]:
    """With `longest`, the most episodes between two edges, it is written for `grad`."""

    def one(mdp: MDP, key: Array, agent: Agent, progress: Progress | None, edges: Array) -> Any:
        loop = learner(agent, mdp, budget=budget)
        fresh = Progress.create(key, loop, diagnostics, tally)
        if progress and _summed(progress) != _summed(fresh):
            raise ValueError(f"The earlier run summed {_summed(progress)}; so must this one.")
        step = functools.partial(play, key, loop, measure=measure, tally=tally, longest=longest)
        first = progress.replace(carry=loop.setting.resumed(progress.carry)) if progress else fresh
        return lax.scan(jax.checkpoint(step) if longest else step, first, (edges[:-1], edges[1:]))

    # Lanes trace, which would hide the values that `jax.disable_jit` is meant to show.
    function = one if longest or jax.config.values["jax_disable_jit"] else runs_last(one)
    with reversible(bool(longest)):
        progress, records = function(mdp, key, agent, progress, edges)
    for name, values in records.measures.items():
        check_size(f"The records of the measure '{name}'", *values.shape)
    return progress, records


def _summed(progress: Progress) -> list[str]:
    return [f"{name}{list(x.total.shape) or ''}" for name, x in sorted(progress.tallies.items())]


def _check_key(key: Array) -> None:
    dtype, shape = getattr(key, "dtype", int), np.shape(key)
    typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if shape != (() if typed else (2,)) or not (typed or dtype == np.uint32):
        raise ValueError(
            "key must be one key, such as jax.random.key(0). For many, use jax.vmap or rl.sweep."
        )


def _check_resume(
    resume: Result, episodes: np.ndarray, budget: int, diagnostics: bool, setting: str
) -> None:
    done = resume.schedule[-1]
    if resume.episodes.ndim != 1:
        raise ValueError("resume holds a batch of runs: map over it with jax.vmap.")
    if setting != resume.setting:
        raise ValueError(f"The earlier run is {resume.setting}, and this one is {setting}.")
    if budget != resume.budget:
        raise ValueError(
            f"The earlier run had budget={resume.budget:,}, not {budget:,}. The budget sets the "
            "agent's widths, so give the whole of it from the start."
        )
    if episodes[-1] < done:
        raise ValueError(
            f"num_episodes={episodes[-1]:,} counts from the start, and {done:,} are already done."
        )
    if diagnostics != (resume.diagnostics is not None):
        raise ValueError(f"The earlier run had diagnostics={not diagnostics}; so must this one.")
    missing = np.setdiff1d(episodes[episodes <= done], resume.schedule)
    if len(missing):
        raise ValueError(
            f"records asks for episode {missing[0]:,}, which the earlier run did not record."
        )


def _changed(before: dict[str, Array], now: dict[str, Array]) -> Array | bool:
    """Refuse to add sums that were measured against other things. If traced, return whether so."""
    changed: Any = False
    for name, old in before.items():
        differs = old.shape != now[name].shape or (old != now[name]).any()
        if not checks.traced(differs) and differs:
            raise ValueError(
                f"The earlier run differs in its {name}, so its regret and violation cannot be "
                "added to this run's. Start a new run."
            )
        changed |= differs
    return changed


def _joined(resume: Result, new: Record, episodes: np.ndarray) -> Record:
    if resume.measures.keys() != new.measures.keys():
        raise ValueError(f"The earlier run measured {list(resume.measures)}; so must this one.")
    if resume.curves.keys() != new.curves.keys():
        raise ValueError(f"The earlier run recorded {list(resume.curves)}; so must this one.")
    kept = np.isin(resume.schedule, episodes)
    old = resume.curves, resume.diagnostics, resume.measures
    parts = new.curves, new.diagnostics, new.measures
    curves, diagnostics, measures = jax.tree.map(
        lambda before, after: jnp.concatenate([before[kept], after]), old, parts
    )
    return Record(curves, diagnostics, measures, new.fault)
