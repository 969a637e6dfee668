"""A long Python loop in an agent is slow to compile, and its author is told so."""

import inspect

import flax.struct
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.support import CONSTRAINED, layout_of


class Greedy(rl.Agent):
    unrolled: bool = flax.struct.field(pytree_node=False, default=True)

    def init(self, key, spec):
        return rl.Counts.create(spec)

    def plan(self, key, state, spec, episode):
        def backup(counts, next_values, stage):
            here = counts.at(stage)
            return here.mean_rewards + here.expect(next_values, stage)

        if not self.unrolled:
            return rl.backward_induction(key, spec, backup, state)
        values, actions = jnp.zeros(spec.num_states), []
        for stage in reversed(range(spec.horizon)):
            q_values = backup(state, values, stage)
            values = q_values.max(-1)
            actions.insert(0, q_values.argmax(-1))
        return rl.Plan(jnp.eye(spec.num_actions)[jnp.stack(actions)])

    def update(self, key, state, spec, episode, trajectory):
        return state.update(trajectory)


def place(agent, mdp, engine="xla"):
    """All that a sweep does before it compiles. In the tests, a warning is an error."""
    return layout_of({"a": agent}, {"e": mdp}, seeds=1, num_episodes=2, engine=engine)


@pytest.mark.parametrize("engine", ["kernel", "xla"])
def test_a_python_loop_over_stages_gets_a_warning(engine):
    with pytest.warns(UserWarning, match=r"rl\.backward_induction .* jax\.lax\.scan") as caught:
        place(Greedy(), rl.envs.river_swim(horizon=50), engine)
    (warning,) = caught
    lines, start = inspect.getsourcelines(Greedy.plan)
    named = int(str(warning.message).partition("test_unrolling.py:")[2].split(":")[0].split()[0])
    assert start <= named < start + len(lines)


@pytest.mark.parametrize(("unrolled", "horizon"), [(True, 10), (False, 50)])
def test_a_short_loop_or_a_scan_gets_none(unrolled, horizon):
    (cell,) = place(Greedy(unrolled), rl.envs.river_swim(horizon=horizon)).cells
    assert cell.program(0).process.warning is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # an agent's caveats
@pytest.mark.parametrize("name", [x for x in rl.agents.__all__ if x != "optimistic"])
def test_no_built_in_agent_gets_one(name):
    """Every size is one at which a Python loop over it would be reported."""
    is_linear = "lsvi_" in name or name == "eleanor"
    mdp = rl.envs.linear_mdp(40, 33, 34, 50) if is_linear else rl.envs.garnet(40, 33, 34, 50)
    if name == "ucrl_vtr":
        mdp = rl.envs.linear_mixture(40, 33, 34, 50)
    if name in CONSTRAINED:
        mdp = mdp.with_constraint(np.zeros((40, 33)), 1.0)
    agent = getattr(rl.agents, name)(
        **({"baseline": 0, "baseline_cost": 0.0, "warm_up": 1} if name == "dope" else {})
    )
    (cell,) = place(agent, mdp).cells
    assert cell.program(0).process.warning is None
