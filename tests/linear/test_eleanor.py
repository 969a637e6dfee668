import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.linear import oracle as tiny
from tests.linear.oracle import Model, fit, norms, oracle, plan_after, q_values, shifted_value


@functools.cache
def solved(form):
    cases = [tiny.draw_case(seed, form) for seed in range(40)]
    models = [fit(case.features, tiny.ACTIONS, case.history, 1.0, False) for case in cases]
    optima = [oracle(model, case.radius) for model, case in zip(models, cases, strict=True)]
    return cases, models, *np.transpose(optima), tiny.search(cases)


def local_value(model, radius):
    return q_values(model, radius * norms(model))[0, 0].max()


def lengths(model, shifts):
    return np.sqrt(np.einsum("...hgi,hgij,...hgj->...hg", shifts, model.gram, shifts))


@pytest.mark.slow
@pytest.mark.parametrize("form", tiny.FORMS)
def test_the_solver_never_exceeds_the_oracle_and_mostly_finds_it(form):
    _, _, best, bounds, plans = solved(form)
    found = tiny.start_values(plans)
    assert (found <= best + tiny.TOLERANCE).all()
    assert (best <= bounds + 1e-5).all()
    assert np.mean(found >= best - tiny.TOLERANCE) >= 0.9


@pytest.mark.mostly_slow
@pytest.mark.parametrize("form", tiny.FORMS)
def test_the_shifts_are_feasible_and_reproduce_the_plan(form):
    cases, models, _, _, plans = solved(form)
    for case, model, plan in zip(cases, models, plans, strict=True):
        shifts = np.asarray(plan.info, float)
        assert lengths(model, shifts).max() <= case.radius * (1 + 1e-5)
        bonus = np.einsum("sagd,hgd->hsa", model.features, shifts)
        np.testing.assert_allclose(plan.q_values, q_values(model, bonus), atol=1e-4)


def test_no_sampled_shift_beats_the_oracle():
    rng = np.random.default_rng(0)
    cases, models, best, bounds, _ = solved("state_action")
    assert (bounds > best + 1e-4).any()  # some cases need the cone programs
    for case, model, value in zip(cases, models, best, strict=True):
        shifts = rng.normal(1, 1, (500, *model.gram.shape[:-1]))
        shifts *= case.radius / lengths(model, shifts)[..., None]
        assert shifted_value(model, shifts).max() <= value


def test_with_one_hot_features_global_optimism_is_at_most_local_and_often_less():
    cases, models, best, bounds, _ = solved("one_hot")
    local = np.array([local_value(m, c.radius) for m, c in zip(models, cases, strict=True)])
    np.testing.assert_allclose(best, bounds, atol=1e-5)
    assert (best <= local + 1e-5).all()
    assert np.mean(best < local - 1e-3) > 0.25


def test_a_model_with_negative_entries_can_put_global_optimism_above_local():
    features = np.array([[1, 0], [0, 1], [0.5, 0.5]])
    spec = rl.MDP.from_factors(features, np.eye(3)[None, :2], np.zeros((1, 2)), horizon=2).spec(2)
    # Stage 0 saw 2 -> 0 and 1 -> 1. Stage 1 has seen nothing.
    steps = rl.Trajectory(np.array([[2, 0], [1, 1]]), np.zeros((2, 1), int), np.zeros((2, 1)), None)
    first = fit(features, 1, steps, 1.0, False)
    np.testing.assert_allclose(first.transitions[0, 0, 0], np.array([4, -1, 0]) / 11)
    model = Model(
        first.features,
        np.concatenate([first.gram, np.eye(2)[None, None]]),
        np.concatenate([first.transitions, 0 * first.transitions]),
        np.zeros((2, 3, 1)),
    )
    assert local_value(model, 1.0) == pytest.approx(1.177261, abs=1e-6)
    assert oracle(model, 1.0).value == pytest.approx(1.279362, abs=1e-6)

    @jax.jit
    def start_value(agent):
        state = fresh = agent.init(None, spec)
        for path in ([2, 0, 0], [1, 1, 0]):
            episode = rl.Trajectory(jnp.array(path), jnp.zeros(2, int), jnp.zeros(2), None)
            state = agent.update(None, state, spec, 0, episode)
        state = jax.tree.map(lambda seen, unseen: seen.at[1].set(unseen[1]), state, fresh)
        return agent.plan(jax.random.key(0), state, spec, 2).q_values[0, 0, 0]

    agent = rl.agents.eleanor(beta=1.0, starts=1, steps=1, pooled=False)
    assert start_value(agent) == pytest.approx(1.279362, abs=1e-5)


def test_with_one_stage_global_optimism_is_local():
    mdp = rl.envs.linear_mdp(5, 3, 4, horizon=1)
    history = tiny.explore(np.random.default_rng(0), mdp, 9)
    plan = plan_after(rl.agents.eleanor(beta=0.7, starts=1, steps=1), mdp.spec(9), history)
    expected = local_value(fit(mdp.features, 3, history, 1.0, True), 0.7)
    assert plan.q_values[0, 0].max() == pytest.approx(expected, abs=1e-5)


def test_the_default_radius_holds_the_shift_that_gives_the_optimal_value():
    for seed in range(5):
        mdp = rl.envs.linear_mdp(4, 2, 3, 3, seed)
        history = tiny.explore(np.random.default_rng(seed), mdp, 300)
        model, truth = fit(mdp.features, 2, history, 1.0, True), rl.solve(mdp)
        ahead = np.einsum("hsat,ht->hsa", model.transitions, np.asarray(truth.values)[1:])
        errors = np.asarray(truth.q_values) - model.rewards - ahead
        shifts = np.einsum("ds,hsa->had", np.linalg.pinv(model.features[:, 0, 0]), errors)
        assert shifted_value(model, shifts) == pytest.approx(float(truth.value), abs=1e-5)

        noise = np.sqrt(np.linalg.slogdet(model.gram)[1] + 2 * np.log(3 * 2 / 0.05)) / 2
        radii = (noise + np.sqrt(3)) * np.array([[3], [2], [1]])
        assert (lengths(model, shifts) <= radii).all()
        plan = plan_after(rl.agents.eleanor(), mdp.spec(300), history)
        used = lengths(model, np.asarray(plan.info, float))
        np.testing.assert_allclose(used[used > 0], radii[used > 0], rtol=1e-4)
        assert plan.q_values[0, 0].max() >= truth.value


def test_a_search_too_large_for_memory_is_refused():
    spec = rl.envs.linear_mdp(500, 4, 3, 20).spec(1)
    with pytest.raises(ValueError, match="starts=65,536 would need"):
        jax.eval_shape(rl.agents.eleanor(starts=2**16).init, None, spec)
