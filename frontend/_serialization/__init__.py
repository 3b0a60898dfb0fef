"""Saving and loading nested state."""

from gradkiln._serialization.files import load, save

__all__ = ["load", "save"]
