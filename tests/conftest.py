import gc
import os
import signal

import hypothesis
import jax
import pytest

from tests import shapes
from tests.stand_in import Unavailable, build

# Most of the tests' time is XLA's compilation, which its older emitters halve. Only
# `make test-slow` asks for them; every other target runs the XLA that users get.
if os.environ.get("OLDER_EMITTERS") and jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

shapes.enforce("agents", "confidence", "linear", "mdp", "planning", "runner")
# JAX's caches grow to millions of objects, and each full collection would walk them all.
gc.set_threshold(100_000, 20, 100)
# A shell starts background jobs with Ctrl-C ignored, which the tests' own processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tests that change the compiler must not meet each other's kernels.
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("mostly_slow") and not item.get_closest_marker("slow"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


@pytest.fixture(scope="session", autouse=True)
def poisoned_memory():
    """On the CPU, what a kernel reads before it has written it is NaN, or -1 as an integer."""
    from tests.engines.poison import poison

    with pytest.MonkeyPatch.context() as patch:
        poison(patch)
        yield


@pytest.fixture
def played(monkeypatch):
    """Call it for the episodes that have been computed since the last call."""
    from jaxopt_rl.engines.workers import Workers

    counts, run = [], Workers.run

    def counting(self, jobs):
        for chunk in run(self, jobs):
            counts.append(len(chunk.part) * (chunk.done - chunk.since))
            yield chunk

    monkeypatch.setattr(Workers, "run", counting)
    return lambda: sum(counts.pop() for _ in counts[:])


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The environment in which a new process finds a stand-in for a GPU."""
    try:
        return build(tmp_path_factory.mktemp("stand_in"))
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The tests' processes share a cache, which starts empty and is not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
