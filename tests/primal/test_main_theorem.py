"""Optimism over models is optimism over values: by a convex program, and by the certificate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.primal.models import assert_flows, awkward

KEY = jax.random.key(0)
AGENTS = ["ucrl2", "ucrl2b", "kl_ucrl", "forward_kl_ucrl", "chi2_ucrl"]
SOME = ["ucrl2b", "forward_kl_ucrl"]  # a plain center and a smoothed one
MDPS = {"river": rl.envs.river_swim, "awkward": awkward}
BUDGET = 300


@functools.cache
def learned(env, episodes=BUDGET):
    """The MDP, its spec and the counts of a run, which all tabular agents share."""
    mdp, agent = MDPS[env](), rl.agents.ucbvi(scale=0.1)
    result = rl.run(KEY, agent, mdp, num_episodes=episodes, budget=BUDGET, records=1)
    return mdp, mdp.spec(BUDGET), result.state


@jax.jit
def planned(agent, state, spec):
    return agent.plan(KEY, state, spec, 0)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "env"), [(name, "river") for name in AGENTS] + [(name, "awkward") for name in SOME]
)
def test_the_primal_optimum_and_the_certificate_meet_the_planned_value(name, env):
    for episodes, scale in (3, 0.2), (BUDGET, 1.0), (BUDGET, 0.1), (BUDGET, 0.0):
        mdp, spec, state = learned(env, episodes)
        agent = getattr(rl.agents, name)(scale=scale, known_rewards=env == "awkward")
        plan = planned(agent, state, spec)
        dual = float(plan.q_values[0].max(-1) @ mdp.initial)

        primal = rl.primal.optimistic(agent, state, spec)
        assert primal.value == pytest.approx(dual, abs=1e-4 * mdp.horizon)
        assert_flows(primal.occupancy, primal.model, mdp, tolerance=1e-4)

        certificate = rl.certify(agent, state, spec, plan)
        assert certificate.ok
        assert abs(certificate.gap) <= 1e-5 * mdp.horizon**2
        assert_flows(certificate.occupancy, certificate.model, mdp, tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOME)
def test_both_models_lie_in_the_set_and_pay_the_optimistic_value(name):
    """As MDPs of their own, they are solved by the ordinary planner."""
    mdp, spec, state = learned("awkward")
    agent = getattr(rl.agents, name)(scale=0.1, known_rewards=True)
    plan, primal = planned(agent, state, spec), rl.primal.optimistic(agent, state, spec)
    confidence, seen = agent.confidence, np.asarray(state.visits) > 0
    log_term = np.log(3 * 4 * 3 * 4 * BUDGET / 0.05)
    radii = confidence.radius(state.visits, num_states=4, log_term=log_term, scale=0.1)
    certified = rl.certify(agent, state, spec, plan)
    for model, policy in (primal.model, primal.policy), (certified.model, plan.policy):
        spent = confidence.divergence(model, confidence.center(state.dense()))
        assert (spent <= radii + 1e-4)[seen].all()
        best = rl.MDP.from_arrays(
            model, spec.rewards, horizon=4, layout="hsas", reward_layout="hsa", initial=mdp.initial
        )
        assert float(rl.evaluate(best, policy).value) == pytest.approx(primal.value, abs=1e-4)
    assert certified.slack == pytest.approx(float((radii - spent)[seen].min()), abs=1e-6)


def test_with_no_data_every_step_pays_one():
    _, spec, _ = learned("river")
    agent, empty = rl.agents.ucrl2(), rl.Counts.create(spec)
    certificate = rl.certify(agent, empty, spec, planned(agent, empty, spec))
    assert rl.primal.optimistic(agent, empty, spec).value == pytest.approx(20)
    assert (certificate.ok, certificate.gap, certificate.slack) == (True, 0, np.inf)


def test_perturbed_plans_fail():
    _, spec, state = learned("river")
    agent = rl.agents.ucrl2(scale=0.1)
    plan = planned(agent, state, spec)

    def certify(**changes):
        return rl.certify(agent, state, spec, plan.replace(**changes))

    for shift in 0.05, -0.05:
        shifted = certify(q_values=plan.q_values + shift)
        assert not shifted.ok
        assert shifted.gap == pytest.approx(shift, abs=1e-4)
    other_action = certify(policy=plan.policy.at[5].set(1 - plan.policy[5]))
    assert not other_action.ok
    assert other_action.gap > 0.01
    # No run starts in state 3, so only the residual can see this one.
    off_path = certify(q_values=plan.q_values.at[0, 3, 0].add(0.05))
    assert not off_path.ok
    assert (off_path.gap, off_path.residual) == pytest.approx((0, 0.05), abs=1e-4)
    assert not certify(q_values=plan.q_values.at[7, 2, 1].set(jnp.nan)).ok
    assert not certify(q_values=planned(rl.agents.ucrl2(scale=0.2), state, spec).q_values).ok


def test_a_model_outside_the_set_fails_although_the_gap_closes():
    class Overreaching(rl.confidence.L1):
        def _moved(self, rows, radius):
            return super()._moved(rows, 2 * radius)

    _, spec, state = learned("river")
    agent = rl.agents.optimistic(Overreaching(), scale=0.1)
    certificate = rl.certify(agent, state, spec, planned(agent, state, spec))
    assert abs(certificate.gap) < 1e-4
    assert certificate.slack < -0.01
    assert not certificate.ok


def test_certify_maps_over_runs_under_jit():
    _, spec, _ = learned("river")
    agent, states = rl.agents.ucrl2(scale=0.1), [learned("river", k)[2] for k in (3, BUDGET)]

    def certify(state):
        return rl.certify(agent, state, spec, planned(agent, state, spec))

    stacked = jax.tree.map(lambda *x: jnp.stack(x), *states)
    batch = jax.jit(jax.vmap(certify))(stacked)
    assert batch.ok.all()
    np.testing.assert_allclose(batch.model[1], certify(states[1]).model, atol=1e-6)
    with pytest.raises(ValueError, match="From a batch of runs"):
        rl.primal.optimistic(agent, stacked, spec)


def test_refusals():
    mdp, spec, state = learned("river")
    agent = rl.agents.ucrl2()
    plan = planned(agent, state, spec)
    for check in rl.primal.optimistic, functools.partial(rl.certify, plan=plan):
        with pytest.raises(ValueError, match=r"with a confidence set.*not UCBVI"):
            check(rl.agents.ucbvi(), state, spec)
        with pytest.raises(ValueError, match='bonus="exact"'):
            check(rl.agents.ucrl2(bonus="bound"), state, spec)
        with pytest.raises(ValueError, match=r"mdp\.spec"):
            check(agent, state, mdp)
        with pytest.raises(ValueError, match="counts of shape"):
            check(agent, learned("awkward")[2], spec)
    with pytest.raises(ValueError, match="plan must have q_values"):
        rl.certify(agent, state, spec, rl.Plan(plan.policy))
    large = rl.envs.garnet().spec(10)
    with pytest.raises(ValueError, match=r"100,000.*rl.certify"):
        rl.primal.optimistic(agent, rl.Counts.create(large), large)
