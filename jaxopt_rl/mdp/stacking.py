"""Many MDPs as one pytree, for `vmap`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rl.mdp.dynamics import Sparse
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.mdp.model import MDP
from jaxopt_rl.mdp.outcomes import pad


def stack_mdps(mdps: Sequence[MDP]) -> MDP:
    """MDPs of one size as one pytree with a leading axis, for `jax.vmap`.

    Args:
        mdps: they must agree in their sizes, horizon and kind of noise.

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
        mdps = [widen(mdp, width, payoffs) for mdp in mdps]
    if len({(mdp.state_names, mdp.action_names) for mdp in mdps}) > 1:
        mdps = [mdp.replace(state_names=None, action_names=None) for mdp in mdps]
    return jax.tree.map(lambda *tables: jnp.asarray(np.stack(tables)), *mdps)


def _traits(mdp: MDP) -> dict[str, Any]:
    kernel = mdp.dynamics
    tables = "rewards", "available", "features", "observations"
    return {
        "horizon": mdp.horizon,
        "reward noise": mdp.reward_noise,
        **{f"the shape of {name}": getattr(getattr(mdp, name), "shape", None) for name in tables},
        "the shape of transitions": kernel.probabilities.shape[:-1]
        if isinstance(kernel, Sparse)
        else [np.shape(table) for table in jax.tree.leaves(kernel)],
    }


def widen(mdp: MDP, width: int, payoffs: bool = False) -> MDP:
    """The same MDP with impossible successors added, and rewards for each slot if `payoffs`."""
    kernel = mdp.dynamics
    assert isinstance(kernel, Sparse)
    *rows, old = kernel.probabilities.shape
    if old == width and (kernel.payoffs is not None or not payoffs):
        return mdp
    columns = [kernel.probabilities]
    if kernel.payoffs is not None or payoffs:
        paid = mdp.rewards[..., None] if kernel.payoffs is None else kernel.payoffs
        columns.append(jnp.broadcast_to(paid, (*rows, old)))
    states = np.arange(old) if kernel.successors is None else kernel.successors
    successors, tables = pad(
        tuple(rows),
        np.repeat(np.arange(np.prod(rows)), old),
        np.broadcast_to(states, (*rows, old)).ravel(),
        [np.ravel(column) for column in columns],
        width,
    )
    paid_table = tables[1] if len(tables) > 1 else None
    return mdp.replace(dynamics=Sparse.create(successors, tables[0], paid_table))
