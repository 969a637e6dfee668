"""How the runner's own variables are shown. Any other goes by its name."""

from typing import NamedTuple


class Display(NamedTuple):
    name: str
    absent: str = "undefined"  # What is said of an agent that has it in no seed.
    section: str = "Measures"
    note: str = ""
    log: bool = False  # The variable may span many decades.
    accuracy: bool = False  # The report shows when the variable falls to each level.
    signed: bool = False  # Under a constraint it may be negative, so a log axis is symmetric.


VIOLATION = "violation"  # Wherever regret is compared, this variable stands beside it.
_DISPLAYS = {
    "regret": Display("regret", signed=True),
    VIOLATION: Display(
        "violation",
        "no constraint",
        "Constraint",
        "Violation sums each episode's expected cost above the limit. Regret is against the best "
        "policy within the limit, so violating it can make regret negative.",
    ),
    "net_violation": Display(
        "net violation",
        "no constraint",
        "Constraint",
        "Net violation sums the expected cost less the limit, so episodes below the limit cancel "
        "those above it.",
        signed=True,
    ),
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
    """The variables of `_DISPLAYS` first, in its order."""
    return [x for x in _DISPLAYS if x in variables] + [x for x in variables if x not in _DISPLAYS]


def display(variable: str) -> Display:
    return _DISPLAYS.get(variable) or Display(variable)
