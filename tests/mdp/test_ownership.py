"""What was checked is a copy, so that a caller may go on editing the arrays it was made from."""

import inspect

import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.mdp.reference import MASK, START, A, H, P, R, S

FEATURES = np.eye(S)
PARTS = {"initial": START, "available": MASK, "features": FEATURES, "observations": FEATURES}


def base():
    return rl.MDP.from_arrays(P, R, horizon=H, reward_noise=0.1)


BUILDERS = {
    "from_arrays": (
        lambda **x: rl.MDP.from_arrays(horizon=H, **x),
        {"transitions": P, "rewards": R, "reward_range": [-9.0, 9], **PARTS},
    ),
    "from_factors": (
        lambda **x: rl.MDP.from_factors(horizon=H, **x),
        {"features": FEATURES, "factors": P.swapaxes(0, 1), "reward_weights": R.T},
    ),
    "with_features": (lambda **x: base().with_features(**x), {"features": FEATURES}),
    "replace": (lambda **x: base().replace(**x), {"rewards": R, "reward_std": 0.5, **PARTS}),
    "replace in a stack": (
        lambda **x: rl.stack_mdps([base()] * 2).replace(**x),
        {name: [x, x] for name, x in {"rewards": R, **PARTS}.items()},
    ),
    "Spec.create": (
        lambda **x: rl.Spec.create(S, A, H, 10, **x),
        {"rewards": np.full((S, A), 0.5), **PARTS},
    ),
    "psrl": (rl.agents.psrl, {"prior": P + 1}),
}


def aligned(values):
    """JAX shares a NumPy array's memory only if that starts at a multiple of 64 bytes."""
    values = np.asarray(values)
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    memory = np.zeros(values.nbytes + 64, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][: values.nbytes].view(values.dtype)
    array[:] = values.ravel()
    return array.reshape(values.shape)


def assert_keeps_copies(build, values):
    arrays = {name: aligned(x) for name, x in values.items()}
    leaves = jax.tree.leaves(build(**arrays))
    before = [np.array(leaf) for leaf in leaves]
    for array in arrays.values():
        array[...] = 0
    np.testing.assert_equal([np.array(leaf) for leaf in leaves], before)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_editing_an_array_afterwards_changes_nothing(name, x64):
    with jax.enable_x64(x64):
        assert_keeps_copies(*BUILDERS[name])


@pytest.mark.parametrize("name", rl.agents.__all__)
def test_an_agents_numbers_are_its_own(name):
    build = getattr(rl.agents, name)
    options = inspect.signature(build).parameters
    numbers = {key: x.default for key, x in options.items() if isinstance(x.default, float)}
    sets = {"confidence": rl.confidence.L1()} if "confidence" in options else {}
    if name == "dope":
        numbers |= {"baseline": np.full((2, 2, 2), 0.5), "baseline_cost": 0.5}
    assert_keeps_copies(lambda **x: build(**sets, **x), numbers)
