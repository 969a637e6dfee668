"""Marks on what a release changed, by which folders from earlier releases are still understood."""

from typing import Any

import jax
from flax import struct

ADDED = "added_in"  # the key in a field's metadata
REVISED = "revised_in_"  # the start of a scope's name


def added(release: str, **options: Any) -> Any:
    """A field that earlier releases lacked.

    An agent's new option stays out of its digest while it has its default. A state's new field is
    missing from earlier checkpoints, and starts at 0.
    """
    return struct.field(metadata={ADDED: release}, **options)


def revised(release: str) -> Any:
    """A scope around code whose draws or rounding changed, so that earlier runs may not repeat."""
    return jax.named_scope(REVISED + release)
