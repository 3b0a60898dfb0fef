"""Reads ONNX models as modules. It needs the `onnx` extra."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradkiln._core.frames import at_users_line
from gradkiln.onnx._errors import ModelError, UnsupportedError
from gradkiln.onnx._model import Model

__all__ = ["Model", "ModelError", "UnsupportedError", "load"]


@at_users_line
def load(path: str | os.PathLike[str]) -> Model:
    """Return the model in an ONNX file, with any external data beside it. Its floating-point weights are parameters.

    Raises `UnsupportedError` with all that gradkiln lacks for it, or `ModelError` if it is damaged.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("reading ONNX needs the onnx package; install gradkiln's extra [onnx]", name="onnx")
    from gradkiln.onnx._reading import read_file

    return Model(*read_file(Path(path)))


if TYPE_CHECKING:
    from gradkiln.onnx import backend as backend
else:

    def __getattr__(name: str) -> Any:
        if name == "backend":
            # `from gradkiln.onnx import backend` would call this function again.
            import gradkiln.onnx.backend  # noqa: F401

            return sys.modules["gradkiln.onnx.backend"]
        raise AttributeError(f"module 'gradkiln.onnx' has no attribute {name!r}")
