"""What the runner records, and how each variable is to be shown. A Dataset carries this as the
attributes of its variables, so that reports need not know their names."""

from typing import NamedTuple


class Variable(NamedTuple):
    long_name: str
    units: str = "reward"  # or "cost": the model's own unit of that
    better: str = "lower"  # or "higher", or "" if neither is
    # "score" ranks agents, "limit" must stay 0 and so stands beside any score, "recommendation"
    # ranks the agents that have it, and "accuracy" is a bound at which a run may stop.
    role: str = ""
    section: str = "Measures"  # of a report
    absent: str = "undefined"  # what is said of an agent that has it in no seed
    comment: str = ""
    signed: bool = False  # whether it may be negative

    def attributes(self) -> dict[str, str | int]:
        """As NetCDF can store them."""
        return {name: x if isinstance(x, str) else int(x) for name, x in self._asdict().items()}


VARIABLES = {
    "regret": Variable("regret", role="score", section="Regret", signed=True),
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
        signed=True,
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
    "optimistic_value": Variable("optimistic_value", better="", section="Diagnostics", signed=True),
    "widths": Variable("widths", better="", section="Diagnostics"),
    "martingale": Variable("martingale", better="", section="Diagnostics", signed=True),
    "optimism": Variable("optimism", "", "higher", section="Diagnostics"),
    "covered": Variable("covered", "", "higher", section="Diagnostics"),
}
