"""Data loading and checkpointing."""

from gradkiln.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
