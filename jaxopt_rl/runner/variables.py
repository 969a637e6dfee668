"""What the runner records, and how each variable is to be shown. A Dataset carries this as the
attributes of its variables, so that reports need not know their names."""

from typing import NamedTuple


class Variable(NamedTuple):
    long_name: str
    units: str = "reward"  # or "cost": the model's own unit of that
    better: str = "lower"  # or "higher", or "" if neither is
    # "score": ranks the agents. An environment is judged by the first score that it has.
    # "limit": must stay 0, and so ranks before any score.
    # "recommendation": tunes the agents that have it.
    # "accuracy": a bound at which a run may stop.
    # "bound": a term of the sum that bounds regret. "premise": 1 while that bound must hold.
    role: str = ""
    section: str = "Measures"  # of a report
    absent: str = "undefined"  # what is said of an agent that has it in no seed
    comment: str = ""

    def attributes(self) -> dict[str, str]:
        return self._asdict()


VARIABLES = {
    "regret": Variable("regret", role="score", section="Regret", absent="no optimal value"),
    "returns": Variable(
        "returns",
        better="higher",
        role="score",
        section="Returns",
        comment="Returns are the sum of all rewards so far.",
    ),
    "violation": Variable(
        "violation",
        "cost",
        role="limit",
        section="Constraint",
        absent="no constraint",
        comment="Violation sums each episode's expected cost above the limit. Regret is against "
        "the best policy within the limit, so violating it can make regret negative.",
    ),
    "net_violation": Variable(
        "net violation",
        "cost",
        section="Constraint",
        absent="no constraint",
        comment="Net violation sums the expected cost less the limit, so episodes below the limit "
        "cancel those above it.",
    ),
    "simple_regret": Variable(
        "simple regret",
        role="recommendation",
        section="Recommendations",
        absent="does not recommend",
        comment="Simple regret is the exact loss in value of the policy that the agent recommends.",
    ),
    "error_bound": Variable(
        "error bound",
        role="accuracy",
        section="Recommendations",
        absent="gives no bound",
        comment="The error bound is the agent's own bound on its simple regret. It says nothing "
        "while it exceeds the range of an episode's return.",
    ),
    "optimistic_value": Variable("optimistic value", better="", section="Diagnostics"),
    "widths": Variable("widths", better="", role="bound", section="Diagnostics"),
    "martingale": Variable("martingale", better="", role="bound", section="Diagnostics"),
    "optimism": Variable("optimism", "", "higher", "premise", "Diagnostics"),
    "covered": Variable("covered", "", "higher", "premise", "Diagnostics"),
}
