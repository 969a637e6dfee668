"""Telling a process that was forked from one in which JAX had started. Its threads are gone."""

import os
import sys

_lost_threads: list[int] = []


def jax_has_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "_backends", None))  # not through JAX's own lock, which may be held


def _after_fork() -> None:
    if jax_has_started():
        _lost_threads.append(os.getpid())


def watch() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def check() -> None:
    if _lost_threads:
        raise ValueError(
            "This process was forked after JAX had started, so a sweep would hang in it. Start "
            'workers by "spawn", as in multiprocessing.get_context("spawn").Pool(). One sweep '
            "uses all cores anyway."
        )
