"""Reads the zip files of `torch.save`, without PyTorch and without running anything that they name.

Unpickling yields only plain values and inert stubs for the calls that the file asks for. A second pass makes the
objects, so the pickle's instructions never get hold of a real function, class or tensor.
"""

from __future__ import annotations

import io
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from gradkiln._ops.arguments import Size
from gradkiln._ops.devices import device
from gradkiln._serialization.memory import FormatError, checked_view, dtype_named, reading
from gradkiln._serialization.structure import array_dtypes
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DTYPES, Array, DType
from gradkiln.nn.parameter import Parameter
from gradkiln.runtime.storage import Storage

_STORAGE_DTYPES = {
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
}
_DTYPES = _STORAGE_DTYPES | {f"torch.{dtype.name}": dtype.name for dtype in DTYPES.values()}
_OLD_MODULES = {"__builtin__": "builtins", "numpy.core.multiarray": "numpy._core.multiarray"}


def _tensor(
    storage: Storage, offset: int, shape: Any, strides: Any, requires_grad: bool, hooks: Any, marks: Any = None
) -> Tensor:
    if marks:
        raise FormatError(f"it has a tensor marked {marks}, which gradkiln lacks; clone() it before saving")
    return checked_view(storage, shape, strides, offset).requires_grad_(requires_grad)


def _with_attributes(tensor: Tensor, attributes: Any) -> Tensor:
    vars(tensor).update(attributes or {})
    return tensor


def _parameter(data: Tensor, requires_grad: bool, hooks: Any, attributes: Any = None) -> Tensor:
    return _with_attributes(Parameter(data, requires_grad), attributes)


def _numpy_dtype(code: str, align: bool, copy: bool, *, state: tuple[Any, ...]) -> np.dtype[Any]:
    for dtype in array_dtypes().values():
        if dtype.str[1:] == code and dtype.kind != "V":
            return dtype.newbyteorder(state[1])
    raise FormatError(f"it has a NumPy value of dtype {code!r}, which is not read")


def _numpy_array(cls: Any, empty_shape: Any, code: Any, *, state: tuple[Any, ...]) -> Array:
    _, shape, dtype, by_columns, data = state
    array: Array = np.frombuffer(data, dtype).reshape(shape, order="F" if by_columns else "C")
    return array.copy()


# What stands in for each function that a file may call.
_MAKERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": lambda _, cls, args, state: _with_attributes(_tensor(*args), state),
    "torch.Size": Size,
    "torch.device": lambda *where: device(),
    # A state dict's own state is the versions of PyTorch's layers.
    "collections.OrderedDict": lambda items=(), state=None: OrderedDict(items),
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "numpy.dtype": _numpy_dtype,
    "numpy._core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "numpy._core.multiarray._reconstruct": _numpy_array,
}
# These are only named, as arguments of the functions above.
_CLASSES = ("torch.Tensor", "numpy.ndarray")


class _Stub:
    """A name in the file or, with `args`, a call of it, and what the file then does to the result."""

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name = name
        self.args = args
        self.options: dict[str, Any] = {}
        self.entries: list[tuple[Any, Any]] = []

    def __call__(self, *args: Any) -> _Stub:
        return _Stub(self.name, args)

    def __setstate__(self, state: Any) -> None:
        self.options["state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> _Stub:
        full = f"{_OLD_MODULES.get(module, module)}.{name}"
        if full == "torch._utils._rebuild_tensor_v3":
            raise FormatError("it has a tensor of a dtype that gradkiln lacks, such as uint16 or a float8")
        if full not in (*_MAKERS, *_DTYPES, *_CLASSES):
            raise pickle.UnpicklingError(
                f"it needs {full}, and gradkiln runs no code from a file, even with weights_only=False; "
                "in PyTorch, save only state dicts, dense tensors and plain values"
            )
        return _Stub(full)

    def persistent_load(self, pid: Any) -> _Stub:
        return _Stub("storage", pid)


class _Builder:
    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        self._archive = archive
        self._folder = folder
        self._storages: dict[str, Storage] = {}
        self._makers = _MAKERS | {"storage": self._storage}
        self._made: dict[int, Any] = {}

    def _storage(self, kind: str, dtype: DType, key: str, location: str, count: int) -> Storage:
        if key not in self._storages:
            member = self._archive.getinfo(f"{self._folder}/data/{key}")
            if member.file_size != count * dtype.itemsize:
                raise FormatError(f"storage {key} has {member.file_size} bytes, not those of {count} {dtype.name}")
            self._storages[key] = Storage(np.frombuffer(self._archive.read(member), dtype.numpy).copy(), dtype)
        storage = self._storages[key]
        if storage.dtype is dtype:
            return storage
        if count or storage.array.size:
            raise FormatError(f"storage {key} is used as both {storage.dtype.name} and {dtype.name}")
        # PyTorch lets empty tensors of any dtypes share a storage.
        return Storage(np.empty(0, dtype.numpy), dtype)

    def value(self, node: Any) -> Any:
        """Return what an unpickled node stands for: the same object each time."""
        if id(node) not in self._made:
            self._made[id(node)] = self._make(node)
        return self._made[id(node)]

    def _make(self, node: Any) -> Any:
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(map(self.value, node))
        if isinstance(node, dict):
            return {self.value(key): self.value(item) for key, item in node.items()}
        if not isinstance(node, _Stub):
            return node
        if node.args is None:
            return dtype_named(_DTYPES[node.name]) if node.name in _DTYPES else node.name
        result = self._makers[node.name](*self.value(node.args), **self.value(node.options))
        for key, item in node.entries:
            if not isinstance(result, dict):
                raise FormatError(f"it sets an entry of a {type(result).__name__}")
            result[self.value(key)] = self.value(item)
        return result


def read_archive(file: IO[bytes]) -> Any:
    """Return the object that `torch.save` wrote."""
    with reading("PyTorch zip"), zipfile.ZipFile(file) as archive:
        if not any(member.CRC for member in archive.infolist()):
            # After set_crc32_options(False), PyTorch writes zeros. zipfile checks only a member that has a CRC.
            for member in archive.infolist():
                del member.CRC
        names = archive.namelist()
        folder = names[0].partition("/")[0]
        if f"{folder}/data.pkl" not in names:
            raise FormatError("it is a zip file, but not one from torch.save: it has no data.pkl")
        if f"{folder}/constants.pkl" in names:
            raise FormatError("it is a TorchScript program; in PyTorch, save its state_dict() instead")
        if f"{folder}/byteorder" in names and archive.read(f"{folder}/byteorder") != b"little":
            raise FormatError("it was written on a big-endian machine, which is not supported")
        root = _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()
        return _Builder(archive, folder).value(root)
