"""Linear mixtures and UCRL-VTR, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.support import values_of

A, KEY = rl.agents, jax.random.key(0)
MDP = rl.envs.linear_mixture(6, 2, 3, 4)


def test_a_mixture_with_signed_kernels_and_its_file(tmp_path):
    rng = np.random.default_rng(0)
    rows, rewards = rng.dirichlet(np.ones(3), (2, 3, 3)), rng.random((3, 3))
    mdp = rl.MDP.from_mixture(
        [rows[0], rows[1] - rows[0]], [1, 0.25], rewards, horizon=4, initial=2
    )
    np.testing.assert_allclose(mdp.to_arrays()[0], 0.75 * rows[0] + 0.25 * rows[1], atol=1e-7)
    np.testing.assert_allclose(mdp.to_arrays()[1], rewards, atol=1e-7)
    rl.save_mdp(tmp_path / "m.npz", mdp)
    np.testing.assert_array_equal(rl.load_mdp(tmp_path / "m.npz").spec(1).basis, mdp.basis)
    (caveat,) = A.ucrl_vtr().caveats(mdp)
    assert "norm of 1.03" in caveat and not A.ucrl_vtr(norm=1.04).caveats(mdp)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": [0.5, 0.4]}, "sum"),
        ({"weights": [1.0]}, r"expected \[D\]"),
        ({"basis": np.ones((2, 2, 2))}, r"expected \[D, S, A, S\]"),
        ({"terminal": [1]}, "no option terminal"),
    ],
)
def test_a_wrong_mixture_is_refused(changes, message):
    parts = {"basis": np.full((2, 2, 1, 2), 0.5), "weights": [0.5, 0.5], "rewards": [[0], [1]]}
    with pytest.raises(ValueError, match=message):
        rl.MDP.from_mixture(**parts | changes, horizon=2)


def test_the_agent_needs_a_basis():
    with pytest.raises(ValueError, match="from_mixture"):
        rl.run(KEY, A.ucrl_vtr(), rl.envs.river_swim(), num_episodes=1)
    with pytest.raises(ValueError, match="from_mixture"):  # its rows no longer follow the kernels
        rl.run(KEY, A.ucrl_vtr(), MDP.replace(terminal=[1]), num_episodes=1)


def test_its_plans_and_its_regret_against_numpy():
    agent, count = A.ucrl_vtr(0.5, scale=0.1), 150
    loop = rl.learner(agent, MDP, budget=count)
    outcomes = jax.lax.scan(lambda x, k: loop.step(KEY, x, k), loop.init(KEY), jnp.arange(count))[1]
    outcomes = jax.tree.map(np.asarray, outcomes)
    basis, gram, sums = np.asarray(MDP.basis, float), 0.5 * np.eye(3), np.zeros(3)
    for k, (states, actions) in enumerate(
        zip(outcomes.trajectory.states, outcomes.trajectory.actions, strict=True)
    ):
        inverse, values, rows = np.linalg.inv(gram), np.zeros(6), []
        width = np.sqrt(2 * np.log(20) + np.linalg.slogdet(gram / 0.5)[1])
        for h in reversed(range(4)):
            x = np.einsum("dsat,t->sad", basis, values)
            rows.append((x[states[h], actions[h]], values[states[h + 1]]))
            bonus = (0.5**0.5 + 4 / 2 * width) * np.sqrt(((x @ inverse) * x).sum(-1))
            q_values = np.clip(np.asarray(MDP.rewards) + x @ inverse @ sums + 0.1 * bonus, 0, 4 - h)
            np.testing.assert_allclose(outcomes.plan.q_values[k, h], q_values, atol=1e-4)
            values = q_values.max(-1)
        gram, sums = gram + sum(np.outer(x, x) for x, _ in rows), sums + sum(x * y for x, y in rows)
        loss = values_of(MDP)[0, 0] - values_of(MDP, outcomes.plan.policy[k])[0, 0]
        assert outcomes.regret[k] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("replan", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_it_is_optimistic_at_scale_one_but_not_without_a_bonus(replan):
    agents = rl.grid(A.ucrl_vtr, scale=[1, 0], replan=replan)
    data = rl.sweep(agents, {"e": MDP}, seeds=1024, num_episodes=500, records=1, diagnostics=True)
    assert data.optimism.mean("seed").values.ravel().tolist() == [1, 0]
    assert (data.optimistic_value[0, 0] < 3.7).all()  # not by the clip at H = 4 alone


def test_late_stages_are_optimistic_though_an_early_one_made_the_noise():
    """The first step is a fair gamble between a state that always pays and one that never does."""
    basis = np.eye(3)[[[1, 1, 2], [2, 1, 2]]][:, :, None]
    mdp = rl.MDP.from_mixture(basis, [0.5, 0.5], [[0], [1], [0]], horizon=60)
    best = rl.solve(mdp).q_values

    def below(state, mdp, plan):
        return {"below": (plan.q_values < best - 1e-3).any()}

    data = rl.sweep({"a": A.ucrl_vtr()}, {"e": mdp}, seeds=64, num_episodes=300, measure=below)
    assert data.below.max("episode").mean() <= 0.05
