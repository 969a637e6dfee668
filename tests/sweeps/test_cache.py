"""Kernels on the disk."""

import os

import jax
import pytest
import xarray as xr

import jaxopt_rl as rl
from jaxopt_rl.engines import cache, jaxprs
from jaxopt_rl.engines.kernel import compiler, llvm
from jaxopt_rl.sweeps import programs


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_enable_compilation_cache", True)
    yield tmp_path / "jaxopt_rl" / "kernels"
    jax.config.update("jax_enable_compilation_cache", False)


def afresh(agent=None, mdp=None):
    """As in a new process."""
    programs._programs.clear()
    players = {"a": agent or rl.agents.ucbvi(scale=0.1)}, {"e": mdp or rl.envs.river_swim(4, 6)}
    return rl.sweep(*players, seeds=4, num_episodes=30)


def own(weight):
    return rl.agents.ucbvi(lambda visits, variance, remaining, log_term: weight / visits)


def test_a_second_process_compiles_nothing(kernels, monkeypatch):
    first, users = afresh(), afresh(own(0.1))
    monkeypatch.setattr(compiler, "Schedule", None)
    monkeypatch.setattr(llvm, "object_code", None)
    xr.testing.assert_identical(afresh(own(0.1)), users)
    monkeypatch.setattr(jaxprs, "trace", None)
    xr.testing.assert_identical(afresh(), first)


def test_an_edit_gets_a_kernel_of_its_own(kernels):
    """The mask is compiled in, though it changes no shape."""
    masked = rl.envs.river_swim(4, 6).replace(available=[[True, False]] + [[True, True]] * 3)
    cases = (own(0.1), None), (own(9.0), None), (own(9.0), masked)
    found = [afresh(*case) for case in cases]
    jax.config.update("jax_enable_compilation_cache", False)
    for case, data in zip(cases[1:], found[1:], strict=True):
        xr.testing.assert_equal(afresh(*case), data)
    assert not found[0].equals(found[1]) and not found[1].equals(found[2])


@pytest.mark.parametrize("harm", ["truncated", "flipped", "swapped"])
def test_a_damaged_or_foreign_entry_is_built_again(harm, kernels):
    for name in "ab":
        cache.remembered([name], lambda name=name: name * 99)
    first, second = sorted(kernels.iterdir())
    contents = first.read_bytes(), second.read_bytes()
    for path, own_content, other in zip((first, second), contents, contents[::-1], strict=True):
        flipped = own_content[:-20] + b"c" + own_content[-19:]
        path.write_bytes(
            {"truncated": own_content[:-9], "flipped": flipped, "swapped": other}[harm]
        )
    assert cache.remembered(["a"], lambda: "again") == "again"
    assert cache.remembered(["a"], lambda: "a third time") == "again"


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX owners")
def test_another_users_entry_is_not_taken(kernels, monkeypatch):
    cache.remembered(["a"], lambda: "theirs")
    monkeypatch.setattr(os, "getuid", lambda: next(kernels.iterdir()).stat().st_uid + 1)
    assert cache.remembered(["a"], lambda: "ours") == "ours"


def test_the_entries_used_longest_ago_make_room(kernels, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for name in "abac":
        for path in kernels.glob("*"):
            os.utime(path, (0, path.stat().st_mtime - 10))
        cache.remembered([name], lambda: bytes(1000))
    assert sum(path.stat().st_size for path in kernels.iterdir()) <= 2500
    assert [cache.remembered([name], bytes) == b"" for name in "acb"] == [False, False, True]


def test_a_cache_that_cannot_be_written_costs_only_time(kernels):
    kernels.parent.write_text("a file")
    assert cache.remembered(["a"], lambda: 3) == 3
