"""Which axis of an array is which. Shapes alone decide, so a file's headers are enough."""

import dataclasses
from typing import Self

from jaxopt_rl.core import checks
from jaxopt_rl.mdp.build.outcomes import Spell, keyword
from jaxopt_rl.mdp.limits import check_horizon

CURRENT_FIRST = ("sas", "ass", "ssa", "hsas", "hass", "hssa")  # the second s is the next state
NEXT_FIRST = ("nas", "ans", "nsa", "hnas", "hans", "hnsa")
BY_OUTCOME = (*CURRENT_FIRST, *NEXT_FIRST, "san", "asn", "sna", "hsan", "hasn", "hsna")
LAYOUTS = (*BY_OUTCOME, "sa", "as")  # the last two are tables of next states
REWARD_LAYOUTS = (*LAYOUTS, "hsa", "s")
BY_ACTION = ("ass", "asn", "ans")  # the layouts of a matrix for each action


def infer_layout(shape: tuple[int, ...], spell: Spell) -> str:
    """The layout of a file's transitions, for which there is no default: only one may fit."""
    fitting = [name for name in (*CURRENT_FIRST, "sa") if fits(shape, name)]
    if not fitting:
        raise ValueError(
            f"The transitions have shape {shape}; expected [S, A, S], [A, S, S] or [S, S, A], "
            "optionally with a leading H, or next states [S, A]."
        )
    if len(fitting) > 1:
        raise ValueError(
            f"Transitions of shape {shape} fit more than one order of the axes. Say which with "
            f"{spell('layout', None)}: {', '.join(fitting)}. The first s is the current state; "
            "write n for it if it is the next one."
        )
    return fitting[0]


def layout_of_matrices(layout: str | None) -> str:
    """The layout of a matrix for each action, which the user's must not contradict."""
    if layout not in (None, *BY_ACTION):
        raise ValueError(f"A matrix for each action has the layout ass or ans, not {layout}.")
    return layout or "ass"


@dataclasses.dataclass(frozen=True)
class Axes:
    """The layout of transitions, and the size of each axis by its letter."""

    layout: str
    sizes: dict[str, int]
    spell: Spell

    @classmethod
    def of(cls, shape: tuple[int, ...], layout: str, horizon: int, spell: Spell = keyword) -> Self:
        if not fits(shape, checks.choice("layout", str(layout), LAYOUTS)):
            others = " or ".join(other for other in CURRENT_FIRST if fits(shape, other))
            raise ValueError(
                f"transitions has shape {shape}, but layout='{layout}' means {brackets(layout)}. "
                + (f"It fits {others}." if others else "No other layout fits it either.")
            )
        sizes = {"h": horizon, **dict(zip(layout, shape, strict=True))}
        if sizes["h"] != horizon:
            raise ValueError(f"transitions has {sizes['h']} stages, but the horizon is {horizon}.")
        check_horizon(horizon, sizes["s"], sizes["a"])
        return cls(layout, sizes | {"n": sizes["s"]}, spell)

    def shape(self, layout: str) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in layout)

    def reward_layout(self, shape: tuple[int, ...], given: str | None) -> str:
        """The one layout that rewards of this shape can have."""
        candidates = list(dict.fromkeys(["sa", "hsa", self.layout, "s"]))
        if given is not None:
            candidates = [checks.choice("reward_layout", given, REWARD_LAYOUTS)]
        found = [layout for layout in candidates if self.shape(layout) == shape]
        if not found:
            wanted = " or ".join(f"{brackets(x)} = {self.shape(x)}" for x in candidates)
            raise ValueError(
                f"rewards has shape {shape}; expected {wanted}. For other axes, give their order, "
                f"as in {self.spell('reward_layout', 'as')}."
            )
        if len(found) > 1:
            raise ValueError(
                f"rewards of shape {shape} could be {' or '.join(map(brackets, found))}: "
                f"pass {' or '.join(self.spell('reward_layout', x) for x in found)}."
            )
        return found[0]


def fits(shape: tuple[int, ...], layout: str) -> bool:
    """Whether transitions of this shape can have this layout."""
    if len(shape) != len(layout) or 0 in shape:
        return False
    return len({size for size, axis in zip(shape, layout, strict=True) if axis in "sn"}) == 1


def order(layout: str) -> list[int]:
    """Where the stage, the state, the action and the next state stand in a layout."""
    following = layout.index("n") if "n" in layout else layout.rindex("s")
    return [*(layout.index(axis) for axis in "hsa" if axis in layout), following]


def transposed(layout: str) -> str:
    """The layout in which the first state axis is the next state's."""
    return layout.replace("s", "n", 1)


def brackets(layout: str) -> str:
    return f"[{', '.join(layout.upper())}]"
