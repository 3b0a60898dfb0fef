"""What the translations of layers ask of their arguments."""

from __future__ import annotations

from typing import Any

from gradkiln._pytorch.graph import Value


def floats_of_one_dtype(*args: Any, **kwargs: Any) -> bool:
    """Whether the tensors among a node's arguments are all floats of the same type."""
    dtypes = {argument.dtype for argument in (*args, *kwargs.values()) if isinstance(argument, Value)}
    return len(dtypes) == 1 and dtypes.pop().is_floating_point
