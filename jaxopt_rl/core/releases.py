"""Marks on what a release changed, by which folders from earlier releases are still understood."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import jax
from flax import struct

ADDED = "added_in"  # the key in a field's metadata
_REVISED = "revised_in_"  # the start of a scope's name


def added(release: str, **options: Any) -> Any:
    """A field that earlier releases lacked.

    An agent's new option stays out of its digest while it has its default. A state's new field is
    missing from earlier checkpoints, and starts at 0.
    """
    return struct.field(metadata={ADDED: release}, **options)


def revised(release: str) -> Any:
    """A scope around code whose draws or rounding changed, so that earlier runs may not repeat."""
    return jax.named_scope(_REVISED + release)


def revisions(scopes: Iterable[str]) -> list[str]:
    """The releases that these scopes name."""
    return sorted(name.removeprefix(_REVISED) for name in scopes if name.startswith(_REVISED))


def additions(tree: Any, release: str = "") -> list[str]:
    """For each leaf of a state, the release that added it, or ""."""
    found = []
    for node in jax.tree.leaves(tree, is_leaf=_has_additions):
        if not _has_additions(node):
            found.append(release)
            continue
        for field in dataclasses.fields(node):
            if field.metadata.get("pytree_node", True):
                found += additions(getattr(node, field.name), field.metadata.get(ADDED, release))
    return found


def _has_additions(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and any(
        ADDED in x.metadata for x in dataclasses.fields(node)
    )


def is_after(release: str, other: str) -> bool:
    """No release is before the empty one, which stands for the first."""
    return [int(x) for x in re.findall(r"\d+", release)] > [
        int(x) for x in re.findall(r"\d+", other)
    ]
