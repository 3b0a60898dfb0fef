"""Reads ONNX models as modules. It needs the `onnx` extra."""

from __future__ import annotations

import importlib
import importlib.util
import os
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
    return Model(*importlib.import_module("gradkiln.onnx._reading").read_file(Path(path)))


if TYPE_CHECKING:
    from gradkiln.onnx import backend as backend
else:

    def __getattr__(name: str) -> Any:
        if name == "backend":
            return importlib.import_module("gradkiln.onnx.backend")
        raise AttributeError(f"module 'gradkiln.onnx' has no attribute {name!r}")
