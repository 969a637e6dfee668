import signal

import hypothesis
import jax
import pytest

from tests import shapes
from tests.stand_in import Unavailable, build

shapes.enforce("agents", "confidence", "linear", "mdp", "planning", "runner")
# A shell starts background jobs with Ctrl-C ignored, which the tests' own processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def played(monkeypatch):
    """Call it for the episodes that have been computed since the last call."""
    from jaxopt_rl.sweeps.execution import Execution  # only now, since shapes are hooked on import

    counts, run = [], Execution.run

    def counting(self, *arguments):
        run(self, *arguments)
        counts.append(self.played)

    monkeypatch.setattr(Execution, "run", counting)
    return lambda: sum(counts.pop() for _ in counts[:])


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The environment in which a new process finds a stand-in for a GPU."""
    try:
        return build(tmp_path_factory.mktemp("stand_in"))
    except Unavailable as error:
        pytest.skip(str(error))
