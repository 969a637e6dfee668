"""A user's generator, against the built-in sets and a general solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.confidence.oracles import SETS, check_against_solver, holds, rows, solve_all

FDivergence = rl.confidence.FDivergence
GENERATORS = {
    "forward_kl": lambda u: u * jnp.log(u),
    "reverse_kl": lambda u: -jnp.log(u),
    "chi2": lambda u: u**2 - 1,
}


def hellinger(u):
    return (jnp.sqrt(u) - 1) ** 2


def radius(visits, num_states, log_term):
    return SETS["reverse_kl"].radius(visits, num_states=num_states, log_term=log_term)


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.slow
def test_it_reproduces_a_built_in_set(name):
    values, centers, _ = rows(7, 400)
    centers[1::5, 0] *= 1e-6
    centers /= centers.sum(1, keepdims=True)
    radii = np.append([0], np.geomspace(1e-8, 30, 399)).astype(np.float32)
    ours = FDivergence(GENERATORS[name], radius)
    bonuses, models, bounds = solve_all(ours, values, centers, radii)
    expected = np.asarray(jax.vmap(SETS[name].conjugate)(values, centers, radii))
    attained = ((models - centers) * (values - values.max(1, keepdims=True))).sum(1)
    slack = 1e-4 * np.ptp(values, axis=1)
    assert (abs(bonuses - expected) <= slack).all()
    assert (abs(attained - expected) <= slack).all()
    assert (bounds >= expected - slack).all()
    assert all(holds(name, *row) for row in zip(models, centers, radii, strict=True))
    others = centers[::-1]  # their zeros are elsewhere, so some divergences are infinite
    np.testing.assert_allclose(
        ours.divergence(others, centers), SETS[name].divergence(others, centers), rtol=1e-4
    )


def test_hellinger_agrees_with_cvxpy():
    check_against_solver("hellinger", FDivergence(hellinger, radius), 6, count=24, tolerance=1e-4)


def test_a_generator_outside_the_power_family_and_in_large_units():
    """On two states the best model is found by a scan along the one free direction."""

    def generator(u, xp=jnp):
        return 1000 * (u * xp.log(u) - (u + 1) * xp.log((u + 1) / 2))  # Jensen-Shannon

    p, q = np.array([0.9, 0.1]), np.linspace(0.1, 1, 200_000, endpoint=False)
    spent = p[0] * generator((1 - q) / p[0], np) + p[1] * generator(q / p[1], np)
    confidence = FDivergence(generator, radius, smoothing=0)
    for size in 0.1, 20.0, 600.0:
        expected = q[spent <= size].max() - p[1]
        assert confidence.conjugate([0.0, 1.0], p, size) == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def learned():
    """A batch of Hellinger runs with diagnostics, and their MDP."""
    mdp = rl.envs.river_swim(4, 6)
    agent = rl.agents.optimistic(FDivergence(hellinger, radius, smoothing=0))
    keys = jax.random.split(jax.random.key(0), 3)
    return mdp, jax.vmap(lambda k: rl.run(k, agent, mdp, num_episodes=200, diagnostics=True))(keys)


@pytest.mark.slow
def test_as_an_agent_it_is_optimistic_and_within_the_regret_bound(learned):
    _, runs = learned
    assert (runs.diagnostics.covered == 1).all()
    assert (runs.diagnostics.optimism == 1).all()
    assert (runs.regret <= runs.diagnostics.widths + runs.diagnostics.martingale).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "smoothing"),
    [pytest.param("forward_kl", 1, marks=pytest.mark.slow), ("reverse_kl", 0)],
)
def test_it_plans_as_the_built_in_set_does(learned, name, smoothing):
    mdp, runs = learned
    state, spec = jax.tree.map(lambda x: x[0], runs.state), mdp.spec(200)

    def planned(confidence, bonus):
        agent = rl.agents.optimistic(confidence, bonus=bonus, scale=0.2)
        return jax.jit(agent.plan)(jax.random.key(0), state, spec, 0).q_values

    ours = FDivergence(GENERATORS[name], radius, smoothing=smoothing)
    expected = planned(type(SETS[name])(radius), "exact")
    np.testing.assert_allclose(planned(ours, "exact"), expected, atol=1e-4)
    assert (planned(ours, "bound") >= expected - 1e-4).all()


@pytest.mark.slow
def test_its_plan_has_a_certificate_but_no_convex_program(learned):
    mdp, runs = learned
    state, spec = jax.tree.map(lambda x: x[0], runs.state), mdp.spec(200)
    agent = rl.agents.optimistic(FDivergence(hellinger, radius, smoothing=0.25), scale=0.2)
    assert rl.certify(agent, state, spec, jax.jit(agent.plan)(jax.random.key(0), state, spec, 0)).ok
    with pytest.raises(ValueError, match=r"not of FDivergence. Use rl.certify"):
        rl.primal.optimistic(agent, state, spec)


def test_sets_are_equal_if_their_parts_are():
    one, same = (FDivergence(hellinger, radius, smoothing=0.5) for _ in range(2))
    others = FDivergence(hellinger, radius), FDivergence(GENERATORS["chi2"], radius, smoothing=0.5)
    assert len({one, same, *others}) == 3
    np.testing.assert_allclose(one.center([2, 0]), [5 / 6, 1 / 6], rtol=1e-6)


@pytest.mark.parametrize(
    ("generator", "options", "message"),
    [
        (lambda u: u**2, {}, r"f\(1\) = 0, but f\(1\) = 1"),
        (lambda u: jnp.log(u), {}, "must be convex"),
        (lambda u: jnp.log1p((u - 1) ** 2), {}, "must be convex.*u = 2"),
        (lambda u: jnp.abs(u - 1), {}, "strictly convex.*L1"),
        (lambda u: (u - 1) ** 4, {}, r"f''\(1\) > 0"),
        (lambda u: -jnp.log(2 - u), {}, "must be finite.*u = 2"),
        (lambda u: u * np.log(u), {}, "jax.numpy"),
        (lambda u: ((u - 1) ** 2).sum(), {}, "each entry"),
        ("hellinger", {}, "generator must be a function"),
        (hellinger, {"radius": None}, "radius must be a function"),
        (hellinger, {"smoothing": -1}, "smoothing must be"),
        (GENERATORS["forward_kl"], {"smoothing": 0}, "has not been seen"),
    ],
)
def test_refusals(generator, options, message):
    with pytest.raises(ValueError, match=message):
        FDivergence(generator, **{"radius": radius, **options})
