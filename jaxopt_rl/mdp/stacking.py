"""Many MDPs as one pytree, for `vmap`, or with one layout of successors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rl.mdp.build.successors import pad
from jaxopt_rl.mdp.detours import SPARE, Detours, varies_by_outcome
from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP, check_single


def stack_mdps(mdps: Sequence[MDP]) -> MDP:
    """MDPs of one size as one pytree with a leading axis, for `jax.vmap`.

    Args:
        mdps: they must agree in their sizes, horizon, kind of noise and setting.

    Returns:
        The stack, whose successor lists are padded alike. Names are dropped unless all agree.

    Example:
        >>> stack = rl.stack_mdps([rl.envs.river_swim(2, 1, small_reward=r) for r in (0.25, 0.5)])
        >>> jax.vmap(rl.solve)(stack).value.tolist()
        [0.25, 0.5]
    """
    mdps = list(mdps)
    if not mdps:
        raise ValueError("stack_mdps needs at least one MDP.")
    for mdp in mdps:
        if not isinstance(mdp, MDP):
            check_single(mdp, "stack_mdps")
    first = _traits(mdps[0])
    for index, mdp in enumerate(mdps):
        for name, value in _traits(mdp).items():
            if value != first[name]:
                raise ValueError(
                    f"Stacked MDPs must agree in {name}, but MDP 0 has {first[name]} and "
                    f"MDP {index} has {value}."
                )
    if isinstance(mdps[0].dynamics, Sparse):
        kernels: list[Any] = [mdp.dynamics for mdp in mdps]
        width = max(kernel.probabilities.shape[-1] for kernel in kernels)
        check_size("Stacking these MDPs", len(mdps), *kernels[0].probabilities.shape[:-1], width)
        payoffs = any(kernel.payoffs is not None for kernel in kernels)
        mdps = [widen(mdp, width, payoffs) for mdp in _with_like_detours(mdps)]
    if any(mdp.ends is not None for mdp in mdps):
        mdps = [dataclasses.replace(mdp, ends=mdp.terminal) for mdp in mdps]
    if len({(mdp.state_names, mdp.action_names) for mdp in mdps}) > 1:
        mdps = [mdp.replace(state_names=None, action_names=None) for mdp in mdps]
    return jax.tree.map(lambda *tables: jnp.asarray(np.stack(tables)), *mdps)


def _with_like_detours(mdps: list[MDP]) -> list[MDP]:
    """The same MDPs, with blanks for the detours that only some of them have."""
    if all(mdp.detours is None for mdp in mdps):
        return mdps
    given = [mdp.detours or Detours() for mdp in mdps]
    *_, num_states, num_actions = mdps[0].rewards.shape
    if any(x.terminal_rewards is not None for x in given):
        nothing = np.zeros(num_states)
        given = [
            x.replace(terminal_rewards=nothing) if x.terminal_rewards is None else x for x in given
        ]
    if any(varies_by_outcome(mdp.dynamics, mdp.detours) for mdp in mdps):
        unknown = np.full((num_states, num_actions, 1), np.nan)
        blank = {
            "states": np.full(unknown.shape, SPARE),
            "rewards": unknown,
            "others": unknown[..., 0],
        }
        given = [x.replace(**blank) if x.others is None else x for x in given]
        shapes = [np.shape(x.states) for x in given]  # type: ignore[arg-type]
        rows, width = max((x[:-1] for x in shapes), key=len), max(x[-1] for x in shapes)
        check_size("Stacking these MDPs", len(mdps), *rows, width)

        def padded(table: Any, fill: Any) -> np.ndarray:
            wide = np.full((*rows, width), fill)
            wide[..., : table.shape[-1]] = table
            return wide

        given = [x.with_rows(padded) for x in given]
    return [
        dataclasses.replace(mdp, detours=x.stored()) for mdp, x in zip(mdps, given, strict=True)
    ]


def _traits(mdp: MDP) -> dict[str, Any]:
    kernel = mdp.dynamics
    tables = "rewards", "available", "features", "observations", "costs", "basis"
    return {
        "being continuing": mdp.is_continuing,
        "horizon": mdp.horizon,
        "reward noise": mdp.reward_noise,
        **{f"the shape of {name}": getattr(getattr(mdp, name), "shape", None) for name in tables},
        "the shape of transitions": kernel.probabilities.shape[:-1]
        if isinstance(kernel, Sparse)
        else [np.shape(table) for table in jax.tree.leaves(kernel)],
    }


def align_mdps(mdps: Sequence[MDP]) -> list[MDP]:
    """The same MDPs with the same successor lists, so that an agent's state fits them all.

    Counts are stored for a row's possible next states only. To study a world that changes, align
    its MDPs first. Each row then lists every state that is possible in any of them.

    Args:
        mdps: they must have the same numbers of states and actions, and the same horizon.

    Returns:
        A list of as many MDPs.

    Example:
        >>> rings = [rl.MDP.from_arrays((np.arange(5)[:, None] + k) % 5, np.zeros(5), horizon=2)
        ...          for k in (1, 2)]
        >>> (first, second), key, agent = rl.align_mdps(rings), jax.random.key(0), rl.agents.ucbvi()
        >>> before = rl.run(key, agent, first, num_episodes=1, budget=2)
        >>> print(rl.run(key, agent, second, num_episodes=2, resume=before).state.dense()[0])
        [[0 1 1 0 0]]
    """
    mdps = list(mdps)
    for mdp in mdps:
        check_single(mdp, "align_mdps")
    sizes = list(dict.fromkeys((x.num_states, x.num_actions, x.horizon) for x in mdps))
    if len(sizes) != 1:
        raise ValueError(f"align_mdps needs one size (states, actions, horizon), not {sizes}.")
    num_states, lists = mdps[0].num_states, [mdp.dynamics.successors for mdp in mdps]
    shapes = {None if x is None else x.shape[:-1] for x in lists}
    if None in shapes or len(shapes) > 1:
        return [x if x.dynamics.successors is None else widen(x, num_states) for x in mdps]
    cells = np.unique(np.concatenate([_cells(mdp)[_possible(mdp)] for mdp in mdps]))
    width = int(np.bincount(cells // num_states).max())
    return [_laid_out(mdp, cells, width, False) for mdp in mdps]


def widen(mdp: MDP, width: int, payoffs: bool = False) -> MDP:
    """The same MDP with impossible successors added, and rewards for each slot if `payoffs`."""
    kernel = mdp.dynamics
    if kernel.probabilities.shape[-1] == width and (kernel.payoffs is not None or not payoffs):
        return mdp
    return _laid_out(mdp, _cells(mdp), width, payoffs)


def _cells(mdp: MDP) -> np.ndarray:
    """For each slot, its place in a dense table of transitions."""
    shape, listed = mdp.dynamics.probabilities.shape, mdp.dynamics.successors
    states = np.broadcast_to(np.arange(shape[-1]) if listed is None else listed, shape)
    return np.arange(np.prod(shape[:-1])).repeat(shape[-1]) * mdp.num_states + states.ravel()


def _possible(mdp: MDP) -> np.ndarray:
    return np.ravel(mdp.dynamics.probabilities) > 0


def _laid_out(mdp: MDP, cells: np.ndarray, width: int, payoffs: bool) -> MDP:
    """With slots for these sorted cells, among which are all of its possible transitions."""
    kernel = mdp.dynamics
    assert isinstance(kernel, Sparse)
    shape = kernel.probabilities.shape
    check_size("Widening this MDP's rows", *shape[:-1], width)
    columns = [kernel.probabilities]
    if kernel.payoffs is not None or payoffs:
        paid = mdp.rewards[..., None] if kernel.payoffs is None else kernel.payoffs
        columns.append(jnp.broadcast_to(paid, shape))
    old = _cells(mdp)
    places = np.searchsorted(old, cells).clip(max=len(old) - 1)
    entries = [np.where(old[places] == cells, np.ravel(x)[places], 0) for x in columns]
    successors, tables = pad(shape[:-1], *np.divmod(cells, mdp.num_states), entries, width)
    paid_table = tables[1] if len(tables) > 1 else None
    return dataclasses.replace(mdp, dynamics=Sparse.create(successors, tables[0], paid_table))
