"""A seed's draws may change between releases, but not their distribution."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from tests.released import sweeps

RELEASED = dict(np.load(Path(__file__).with_name("regrets.npz")))
NAMES = sorted({key.split()[1] for key in RELEASED})


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_regret_has_the_released_agents_distribution(name):
    """It would notice a shift of a seventh of a standard deviation."""
    data = sweeps.revised([name])
    for env in data.env.values:
        now, then = data.regret.sel(env=env, agent=name).values, RELEASED[f"{env} {name}"]
        # Rounded, so that equal regrets count as ties.
        assert scipy.stats.ks_2samp(now.round(2), then.round(2), method="asymp").pvalue > 1e-4
        assert abs(scipy.stats.ttest_ind(now, then).statistic) < 4
