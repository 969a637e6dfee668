import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import rgb_to_hsv, to_rgb

import jaxopt_rl as rl
from jaxopt_rl.reports.families import read_pairs
from jaxopt_rl.reports.figures.looks import Looks
from jaxopt_rl.reports.selection import Selection
from tests.reports.datasets import finals, grid, noisy

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")
GRID = grid("a", bonus=["x", "y"], scale=[1, 0.01, 0.1])


def drawn(data, **options):
    lines = rl.plot(data, **options).axes[0].lines
    return {x.get_label(): (x.get_color(), x.get_linestyle(), x.get_marker()) for x in lines}


def styles(data):
    looks = Looks(Selection(data))
    return {label: looks.style(label) for label in data.agent.values}


@given(st.lists(st.integers(0, 5), min_size=1, unique=True))
def test_any_selection_in_any_order_keeps_each_look(positions):
    data = noisy(1, 6, 2, 2, **GRID)
    assert styles(data.isel(agent=positions)).items() <= styles(data).items()


def test_a_single_agent_is_drawn_as_among_the_others():
    data = noisy(2, 6, 2, 2, **GRID)
    assert drawn(data.isel(env=1, agent=4)).items() < drawn(data).items()


def test_a_numeric_grid_is_one_hue_that_darkens_with_the_value():
    colors = np.array([to_rgb(x["color"]) for x in styles(noisy(1, 6, 2, 2, **GRID)).values()])
    hues = rgb_to_hsv(colors)[:, 0].reshape(2, 3)
    assert np.ptp(hues, axis=1).max() < 0.01 and abs(hues[0, 0] - hues[1, 0]) > 0.1
    assert colors.sum(1).reshape(2, 3).argsort().tolist() == [[0, 2, 1]] * 2


def test_shades_follow_the_settings_and_not_the_labels():
    options = {"agent_name": ["a"] * 3, "agent_scale": [0.1, 1, 0.01]}
    data = noisy(1, 3, 2, 2, agents=["a:run=1", "a:run=2", "a:run=3"], **options)
    plain = styles(noisy(1, 3, 2, 2, **grid("a", scale=[0.1, 1, 0.01])))
    assert list(styles(data).values()) == list(plain.values())
    assert list(styles(data.drop_attrs()).values()) == list(plain.values())


@pytest.mark.parametrize(
    ("agents", "scales"), [(["small", "large"], [0.1, 1]), (["a:run=1", "a:run=2"], [1, 1])]
)
def test_agents_named_apart_or_with_equal_settings_get_two_hues(agents, scales):
    data = noisy(1, 2, 2, 2, agents=agents, agent_name=["a", "a"], agent_scale=scales)
    assert [style["color"] for style in styles(data).values()] == ["#0072b2", "#d55e00"]


def test_a_tuned_agent_keeps_its_grids_colour_whatever_was_chosen():
    means = np.array([[1, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1]])
    data = finals(means[..., None].repeat(2, -1), **GRID)
    tuned = drawn(rl.best(data).isel(agent=1))["a:bonus=y"]
    assert tuned[:2] == drawn(data)["a:bonus=y,scale=0.1"][:2]
    both = rl.best(data, ["scale", "bonus"])
    assert drawn(both.isel(env=0)) == drawn(both.isel(env=1))


@pytest.mark.parametrize(
    "agents", [{}, grid("a", scale=range(60)), grid("a", scale=range(12), delta=range(5))]
)
def test_sixty_agents_differ_without_colour(agents):
    found = styles(noisy(1, 60, 1, 1, **agents)).values()
    assert len({(style["marker"], style["linestyle"]) for style in found}) == 60


def test_the_closest_key_gives_the_colour_and_the_name():
    exact = "a:bonus=y,scale=1"
    colors, labels = {"a": "#ff0000", exact: "k"}, {"a": "A", "a:bonus=y": "Y", exact: "$c=1$"}
    data = noisy(1, 6, 2, 2, **GRID).isel(agent=[1, 2, 3, 5])
    found = {name: look[0] for name, look in drawn(data, colors=colors, labels=labels).items()}
    assert list(found) == [
        "A, scale=0.01",
        "A, scale=0.1",
        "$c=1$",
        "Y",
    ]
    assert found["$c=1$"] == "k" and found["A, scale=0.01"] == "#ff8c8c"
    # A key may name an agent that this selection leaves out.
    assert list(drawn(data.isel(agent=0), labels=labels)) == ["A"]


def test_a_flag_splits_after_the_longest_agent():
    data = Selection(noisy(1, 6, 1, 1, **GRID))
    pairs = read_pairs("--label", ["a=$c=1$", "a:bonus=x,scale=0.1=b=c"], data)
    assert pairs == {"a": "$c=1$", "a:bonus=x,scale=0.1": "b=c"}
    with pytest.raises(ValueError, match="--label takes AGENT=VALUE"):
        read_pairs("--label", ["a"], data)
    with pytest.raises(ValueError, match="--label names 'a:scale=7'"):
        read_pairs("--label", ["a:scale=7=A"], data)
