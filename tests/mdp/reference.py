"""One small model, and its value in plain NumPy, to compare every way of writing it with."""

import numpy as np
import pytest

import jaxopt_rl as rl

S, A, H = 4, 3, 5


def model(seed=0):
    """Transitions [S, A, S] in twentieths, signed rewards [S, A], and a mask with gaps."""
    rng = np.random.default_rng(seed)
    mask = rng.random((S, A)) < 0.6
    mask[np.arange(S), rng.integers(A, size=S)] = True
    mask[0] = True, False, True
    chances = rng.multinomial(20, [0.6, 0.3, 0.1, 0], (S, A)) / 20
    return rng.permuted(chances, axis=-1), rng.integers(-50, 20, (S, A)) / 10, mask


P, R, MASK = model()
PAID = np.random.default_rng(1).integers(-9, 9, P.shape) / 2  # by outcome
FINAL = np.array([9.0, -2, 0.5, 4])
START = np.array([0, 0.25, 0, 0.75])


def optimum(transitions=P, rewards=R, mask=True, final=0.0, start=None, horizon=H):
    if np.ndim(rewards) == 3:
        rewards = (transitions * rewards).sum(-1)
    values = np.zeros(len(transitions)) + final
    for _ in range(horizon):
        values = np.where(mask, rewards + transitions @ values, -np.inf).max(-1)
    return pytest.approx(values[0] if start is None else start @ values, rel=1e-5, abs=1e-5)


def value(mdp):
    return float(rl.solve(mdp).value)
