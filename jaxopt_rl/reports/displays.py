"""How the runner's own variables are shown. Any other goes by its name."""

from typing import NamedTuple


class Display(NamedTuple):
    name: str
    absent: str = "undefined"  # What is said of an agent that has it in no seed.
    section: str = "Measures"
    note: str = ""
    log: bool = False  # It may span many decades.
    accuracy: bool = False  # The report shows when it falls to each level.


_DISPLAYS = {
    "simple_regret": Display(
        "simple regret",
        "does not recommend",
        "Recommendations",
        "Simple regret is the exact loss in value of the policy that the agent recommends.",
    ),
    "error_bound": Display(
        "error bound",
        "gives no bound",
        "Recommendations",
        "The error bound is the agent's own bound on its simple regret. It says nothing while it "
        "exceeds the range of an episode's return.",
        log=True,
        accuracy=True,
    ),
}
DIAGNOSTICS = ("optimistic_value", "widths", "martingale", "optimism", "covered")


def in_order(variables: list[str]) -> list[str]:
    """Those of the table first, as they stand there."""
    return [x for x in _DISPLAYS if x in variables] + [x for x in variables if x not in _DISPLAYS]


def display(variable: str) -> Display:
    return _DISPLAYS.get(variable) or Display(variable)
