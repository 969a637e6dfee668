"""A terminal state stays put and pays exactly 0, however it was named and wherever it goes."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from jaxopt_rl.files.gym import gymnasium
from tests.mdp.reference import FINAL, PAID, A, H, P, R, S, model, optimum, value
from tests.support import ROOT, keys, random_tables, staged

ENDS = np.array([False, False, True, False])


def build(transitions=P, rewards=R, **options):
    return rl.MDP.from_arrays(transitions, rewards, **{"horizon": H, "terminal": ENDS, **options})


def ended(transitions, rewards, ends=ENDS):
    """The same model, written out with absorbing states."""
    rewards = np.broadcast_to(rewards.reshape(S, A, -1), transitions.shape)
    where = ends[:, None, None]
    return np.where(where, np.eye(S)[:, None], transitions), np.where(where, 0, rewards)


def assert_ends(mdp, ends):
    np.testing.assert_array_equal(mdp.terminal, ends)
    (transitions, rewards, _), ends = staged(mdp), np.flatnonzero(ends)
    assert (transitions[:, ends, :, ends] == 1).all() and not rewards[:, ends].any()
    assert mdp.reward_range[0] <= 0 <= mdp.reward_range[1]


@pytest.mark.parametrize(
    "terminal",
    [ENDS, ENDS.tolist(), ENDS * 1.0, [2], 2, {2}, "c", ("c",), np.array([2.0])],
    ids=str,
)
def test_a_mask_indices_or_names(terminal):
    mdp = build(terminal=terminal, state_names="abcd")
    assert_ends(mdp, ENDS)
    assert mdp.spec(1).end_reward == mdp.to_unit(0.0)


@pytest.mark.parametrize("terminal", [None, [], [False] * S])
def test_no_terminal_state_costs_nothing(terminal):
    assert build(terminal=terminal).ends is None


@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_values_are_those_of_absorbing_states(seed, by_outcome, final):
    chances, paid, mask = model(seed)
    paid, ends = PAID if by_outcome else paid, np.arange(S) == 1 + seed % 3
    junk = np.where(ends[:, None, None], np.nan, chances)
    options = {"terminal": ends, "terminal_rewards": FINAL if final else None}
    mdp = build(junk, paid, available=mask & ~ends[:, None], **options)
    assert_ends(mdp, ends)
    assert value(mdp) == optimum(*ended(chances, paid, ends), mask, FINAL * final)


def test_a_reward_for_reaching_an_end_needs_no_stages():
    mdp = build(terminal_rewards=5 * ENDS)
    assert mdp.stationary and value(mdp) == optimum(*ended(P, R), final=5 * ENDS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"terminal": [True, False]}, "2 flags, for 4 states"),
        ({"terminal": [-1]}, "from 0 to 3"),
        ({"terminal": [0.5]}, "whole number"),
        ({"terminal": [0, 0, 1]}, "lists a state twice"),
        ({"terminal": "goal"}, "terminal='goal' is not known"),
        ({"terminal": np.ones((S, A), bool)}, "expected a mask"),
        ({"rewards": 1 + 0 * R, "reward_range": (0.5, 2)}, "A terminal state pays 0"),
        ({"rewards": 1 + 0 * R, "reward_range": (1e-9, 2)}, "must hold 0"),
        ({"rewards": np.where(ENDS, 1, -0.04)}, "reward 1 of state 2.* never be paid"),
        ({"rewards": np.outer(ENDS, np.ones(A))}, "never be paid.*terminal_rewards="),
        ({"terminal_rewards": FINAL, "initial": 2}, "may start in a terminal state"),
    ],
)
def test_refusals_name_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        build(**change)


def test_the_loaders_mark_their_ends():
    machine = rl.load_mdp(ROOT / "examples/models/machine.csv", horizon=2)
    assert_ends(machine, [0, 0, 0, 1])
    assert_ends(rl.load_mdp(ROOT / "examples/models/offers.tsv"), [0, 0, 1])
    assert_ends(rl.MDP.from_arrays([[-1]], [[-1]], horizon=2), [0, 1])
    assert_ends(rl.MDP.from_pairs([0], [0], [[0, 1]], [1], horizon=2, terminal=[1]), [0, 1])
    assert_ends(gymnasium(id="FrozenLake-v1"), np.isin(np.arange(16), [5, 7, 11, 12, 15]))
    assert rl.envs.combination_lock().ends is None


def test_changes_keep_the_ends():
    mdp = build(rewards=PAID)
    assert_ends(mdp.replace(rewards=np.ones((H, S, A))), ENDS)
    assert not mdp.with_constraint(np.ones((S, A)), H).costs[ENDS].any()
    with pytest.raises(ValueError, match=r"must hold 0|pays 0"):
        mdp.replace(rewards=np.ones((S, A)), reward_range=(1, 2))
    assert mdp.replace(terminal=None).ends is None
    assert value(build(rewards=PAID, terminal=None).replace(terminal=2)) == optimum(*ended(P, PAID))
    sparse = rl.envs.garnet(9, 2, 2, 3)
    for state in 0, 4, 8:
        assert_ends(new := sparse.replace(terminal=state), np.arange(9) == state)
        assert new.step(jax.random.key(0), 0, state, 1)[0] == state
    for other in build(terminal_rewards=FINAL), rl.envs.linear_mdp(S):
        with pytest.raises(ValueError, match=r"build this MDP anew|factored MDP has no terminal"):
            other.replace(terminal=1)


def test_stacks_and_alignment_keep_the_ends():
    mdps = [
        rl.MDP.from_arrays(*random_tables(seed, 12, 2, 2), horizon=3, terminal=ends)
        for seed, ends in enumerate([None, [3], [0, 11]])
    ]
    stack = rl.stack_mdps(mdps).replace(rewards=np.ones((3, 12, 2)))
    for index, (mdp, aligned) in enumerate(zip(mdps, rl.align_mdps(mdps), strict=True)):
        assert_ends(aligned, mdp.terminal)
        assert_ends(jax.tree.map(lambda x, i=index: x[i], stack), mdp.terminal)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.npz", "m.csv"])
@pytest.mark.parametrize("final", [None, FINAL])
def test_files_keep_the_ends(tmp_path, name, final):
    chances, paid = ended(P, R, np.arange(S) == 3)  # absorbing, but not terminal
    mdp = build(chances, paid[..., 0], terminal_rewards=final)
    rl.save_mdp(tmp_path / name, mdp)
    loaded = rl.load_mdp(tmp_path / name, horizon=H)
    assert_ends(loaded, ENDS)
    assert value(loaded) == pytest.approx(value(mdp))


def test_gymnasium_terminates_at_an_end():
    mdp = rl.MDP.from_arrays([[0, 1], [0, 0]], [[1, 2], [5, 5]], horizon=4, terminal=1)
    env = rl.to_gymnasium(mdp)
    env.reset(seed=0)
    assert [env.step(a)[:3] for a in (0, 1, 0)] == [(0, 1, False), (1, 2, True), (1, 0, True)]
    assert_ends(rl.from_gymnasium(env), [0, 1])
    assert_ends(rl.from_gymnasium(env.P, horizon=4, initial=0), [0, 1])


@pytest.mark.parametrize("noise", ["bernoulli", 2.0])
def test_an_end_has_no_noise(noise):
    mdp = build(reward_noise=noise)
    paths = jax.jit(jax.vmap(lambda key: rl.rollout(key, mdp, np.zeros((H, S), int))))(keys(50))
    over = np.asarray(paths.states[:, :-1] == 2)
    assert over.any() and ((paths.rewards == 0) == over).all()
