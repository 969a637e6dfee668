"""How large a model and a run may be."""

import math
from typing import Any, SupportsInt

from jaxopt_rl.core import checks

MAX_ENTRIES = 2**27  # in any one table: 512 MiB in float32
MAX_OUTCOMES = 2**25  # sorting them into successor lists takes over 100 bytes each
MAX_HORIZON = 100_000
MAX_STEPS = 2**31 - 1  # in one run, since visits are 32-bit integers


def check_size(what: str, *shape: int) -> None:
    """Refuse a table before it is allocated."""
    entries = math.prod(map(int, shape))
    if entries > MAX_ENTRIES:
        sizes = " x ".join(f"{size:,}" for size in shape)
        raise ValueError(
            f"{what} would need a table of {sizes} = {entries:,} entries; "
            f"the limit is {MAX_ENTRIES:,}."
        )


def check_horizon(horizon: Any, *sizes: int) -> int:
    """The horizon as an int, if a plan for so many states and actions fits in a table."""
    horizon = checks.integer("horizon", horizon, 1, MAX_HORIZON)
    check_size("Planning in this MDP", horizon, *sizes)
    return horizon


def check_outcomes(what: str, count: SupportsInt) -> None:
    """Refuse a list of outcomes before it is made."""
    if int(count) > MAX_OUTCOMES:
        raise ValueError(f"{what} have {count:,} nonzero entries; the limit is {MAX_OUTCOMES:,}.")
