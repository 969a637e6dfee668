"""What holds of every conjugate, on rows with ties, zeros, tiny masses and extreme radii."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.confidence.oracles import SETS, holds

STATES = 5
TOLERANCE = 2e-5  # of the span: two conjugates are compared, each good to 1e-5


def vectors(entries):
    return st.lists(entries, min_size=STATES, max_size=STATES).map(np.array)


# Multiples of 1/64 stay exact in float32 when they are scaled and shifted.
values = vectors(st.integers(-2, 2) | st.integers(-256, 256).map(lambda i: i / 64))
masses = vectors(st.just(0.0) | st.floats(0.01, 1) | st.integers(-12, 0).map(lambda i: 10.0**i))
centers = masses.filter(np.any).map(lambda p: p / p.sum())
radii = st.floats(-8, 3).map(lambda power: 10**power)

pytestmark = pytest.mark.parametrize("name", SETS)


def bonus(name, *row):
    return float(SETS[name].conjugate(*row))


@pytest.mark.slow
@given(values, centers, radii)
def test_a_model_in_the_set_attains_the_bonus_which_the_bound_covers(name, v, p, radius):
    found, slack = bonus(name, v, p, radius), TOLERANCE * np.ptp(v)
    q = np.asarray(SETS[name].maximizer(v, p, radius), float)
    assert 0 <= found <= (v.max() - v) @ p + slack
    assert found <= SETS[name].bound(v, p, radius) + slack
    assert holds(name, q, p, radius)
    assert abs((q - p) @ (v - v.max()) - found) <= slack


@given(values, centers, radii, st.integers(0, 20), st.integers(-100, 100))
def test_scaling_values_scales_the_bonus_and_shifting_does_nothing(name, v, p, radius, c, b):
    error = bonus(name, c * v + b, p, radius) - c * bonus(name, v, p, radius)
    assert abs(error) <= TOLERANCE * c * np.ptp(v)


@given(values, centers, radii, radii)
def test_the_bonus_rises_from_zero_and_is_concave_in_the_radius(name, v, p, one, other):
    sizes = 0.0, min(one, other), (one + other) / 2, max(one, other)
    zero, low, middle, high = (bonus(name, v, p, size) for size in sizes)
    slack = TOLERANCE * np.ptp(v)
    assert zero == 0
    assert low <= high + slack
    assert middle >= (low + high) / 2 - slack
    np.testing.assert_allclose(SETS[name].maximizer(v, p, 0.0), p, atol=1e-6)


@given(values, values, centers, radii)
def test_the_backup_is_monotone_in_the_values(name, v, other, p, radius):
    higher = np.maximum(v, other)
    rise = p @ (higher - v) + bonus(name, higher, p, radius) - bonus(name, v, p, radius)
    assert rise >= -TOLERANCE * max(np.ptp(v), np.ptp(higher))
