"""ONNX's standard Backend interface. Models run as compiled code, and the module itself serves as the backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from gradkiln._capture.entry import compile
from gradkiln._core.grad_mode import no_grad
from gradkiln._core.pytree import tree_map
from gradkiln._tensor import Tensor
from gradkiln.cuda import is_available as has_cuda
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._model import Model
from gradkiln.onnx._operators import NEWEST_OPSET
from gradkiln.onnx._reading import read_model

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _model(proto: onnx.ModelProto) -> Model:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return Model(*read_model(copy, "the model", None))


def _refuse(options: Mapping[str, Any]) -> None:
    # ONNX's test runner passes its tolerances on.
    if unknown := options.keys() - {"rtol", "atol"}:
        raise TypeError(f"the backend has no option {', '.join(sorted(unknown))}")


def _array(result: Tensor | None) -> Any:
    # A copy, since an output may be an input or a weight itself.
    return None if result is None else np.array(result.numpy(force=True))


class BackendRep(base.BackendRep):
    """A compiled model. It is compiled anew for each set of values of the inputs that decide a shape."""

    def __init__(self, model: Model, device: str) -> None:
        self._model = compile(model.to(device).requires_grad_(False), freeze=True)
        self._device = device
        self._outputs = base.namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on an array, a sequence of them or a dict by name. The results can be indexed by name too."""
        _refuse(kwargs)
        model = self._model
        if isinstance(inputs, np.ndarray | np.generic):
            inputs = [inputs]
        args, named = ([], inputs) if isinstance(inputs, Mapping) else (list(inputs), {})
        with no_grad():
            given = model._inputs(args, named)
            results = model(*tree_map(lambda x: x.to(self._device) if isinstance(x, Tensor) else x, [*given.values()]))
        results = results if isinstance(results, tuple) else (results,)
        outputs: tuple[Any, ...] = self._outputs(*tree_map(_array, results))
        return outputs


class Backend(base.Backend):
    """Compiles models for "CPU", or for "CUDA" if there is a GPU."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether models can run there."""
        return device in ("CPU", "CPU:0") or (device in ("CUDA", "CUDA:0") and has_cuda())

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether gradkiln has all the operators, attributes and element types of a model."""
        try:
            _model(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Check a model. It is compiled when it first runs."""
        _refuse(kwargs)
        if not cls.supports_device(device):
            raise UnsupportedError(f"there is no device {device!r}")
        return BackendRep(_model(model), device.partition(":")[0].lower())

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise TypeError(f"the node has {len(names)} inputs, but got {len(inputs)}")
        pairs = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=True)
        arrays = {name: np.asarray(x) for name, x in pairs}
        typed = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version())))
        model = helper.make_model(helper.make_graph([node], "node", typed, outputs), opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
