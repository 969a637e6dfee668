"""The regret decomposition, on learning runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.runner.diagnostics import martingale
from tests.support import awkward_mdp, keys, staged, values_of

A = rl.agents
SMALL = rl.envs.garnet(7, 2, 2, 4, reward_noise="bernoulli")
BOUNDED = {
    "ucrl2": (A.ucrl2(), awkward_mdp()),
    "ucrl2b bound": (A.ucrl2b(bonus="bound"), SMALL),
    "kl_ucrl": (A.kl_ucrl(known_rewards=True), SMALL),
    "forward_kl_ucrl bound": (A.forward_kl_ucrl(bonus="bound"), SMALL),
    "chi2_ucrl": (A.chi2_ucrl(), SMALL),
    "lsvi_ucb": (A.lsvi_ucb(), rl.envs.linear_mdp(4, 2, 2, 3)),
}


@pytest.mark.parametrize("case", [*BOUNDED, "ucbvi", "ucbvi bernstein"])
@pytest.mark.slow
def test_identities_and_bounds_along_a_run(case):
    others = {"ucbvi": (A.ucbvi(), SMALL), "ucbvi bernstein": (A.ucbvi("bernstein"), SMALL)}
    agent, mdp = (BOUNDED | others)[case]
    spec = mdp.spec(1500)

    def episode(state, inputs):
        key, index = inputs
        plan = agent.plan(key, state, spec, index)
        path = rl.rollout(jax.random.fold_in(key, 1), mdp, plan.policy)
        path = path.replace(rewards=mdp.to_unit(path.rewards))
        values = jnp.pad(plan.q_values.max(-1), ((0, 1), (0, 0)))
        noise = martingale(mdp, spec, values, plan.policy, path)
        seen = (
            plan,
            values,
            path,
            noise,
            rl.occupancy(mdp, plan.policy),
            agent.audit(state, spec, values, mdp),
        )
        return agent.update(key, state, spec, index, path), seen

    first = agent.init(jax.random.key(0), spec)
    history = jax.device_get(
        jax.jit(lambda: jax.lax.scan(episode, first, (keys(1500), jnp.arange(1500))))()[1]
    )
    unit = mdp.replace(rewards=spec.rewards)
    (transitions, rewards, available), start, optimal = (
        staged(unit),
        np.asarray(mdp.initial),
        values_of(unit),
    )
    for index in range(0, 1500, 50):
        plan, values, path, noise, occupancy, audit = jax.tree.map(lambda x, i=index: x[i], history)
        ahead = np.einsum("hsat,ht->hsa", transitions, values[1:])
        surplus = np.where(available, plan.q_values - rewards - ahead, 0)
        played = values_of(unit, plan.policy)
        excess = start @ (values - played)[0]
        on_path = surplus[np.arange(mdp.horizon), path.states[:-1], path.actions].sum()
        assert excess == pytest.approx((occupancy * surplus).sum(), abs=1e-4)
        assert excess == pytest.approx(on_path + noise, abs=1e-4)
        assert (values >= optimal - 1e-5).all()
        if case in BOUNDED:
            assert audit.covered
            assert ((surplus >= -1e-4) & (surplus <= audit.widths + 1e-4)).all()
            assert start @ (optimal - played)[0] <= (occupancy * audit.widths).sum() + 1e-4


@pytest.mark.slow
def test_recorded_diagnostics_bound_the_regret_and_change_nothing():
    agents = rl.grid(A.ucrl2, scale=[1.0, 0.01]) | {"ucbvi": A.ucbvi(scale=0.1)}
    envs, options = {"awkward": awkward_mdp()}, {"seeds": 64, "num_episodes": 300, "records": 30}
    on = rl.sweep(agents, envs, diagnostics=True, **options).isel(env=0)
    np.testing.assert_array_equal(on.regret, rl.sweep(agents, envs, **options).regret[0])
    safe, reckless, ucbvi = (on.isel(agent=i) for i in range(3))
    assert (safe.covered == 1).all() and (safe.optimism == 1).all()
    assert (safe.regret <= safe.widths + safe.martingale).all()
    assert (safe.optimistic_value >= on.optimal_value).all()
    assert safe.optimistic_value.max() <= 4 * 2 + 1e-5  # four steps at the top reward
    noise = safe.martingale[:, -1]
    assert abs(noise.mean()) < 4 * noise.std() / 8
    assert (reckless.covered[:, -1] == 0).all() and (reckless.optimism[:, -1] == 0).any()
    assert all(ucbvi[name].isnull().all() for name in ("covered", "widths", "martingale"))
    assert ucbvi.optimism.notnull().all()
