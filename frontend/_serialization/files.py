"""`save` and `load`: paths and streams, atomic writes, and telling the formats apart."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, TypeAlias

from gradkiln._backend.devices import moved, storage_of
from gradkiln._core.modes import modes
from gradkiln._core.tensors import TensorBase
from gradkiln._ops.creation import empty
from gradkiln._ops.devices import resolve_device
from gradkiln._serialization.checksum import BLANK_CHECKSUM, fill_in_checksum
from gradkiln._serialization.memory import FormatError
from gradkiln._serialization.native import read_safetensors
from gradkiln._serialization.pytorch import read_archive
from gradkiln._serialization.structure import describe
from gradkiln.ir.types import Array
from gradkiln.runtime.files import replace_file
from gradkiln.runtime.storage import CPU, CUDA, Storage

_File: TypeAlias = str | bytes | os.PathLike[Any] | IO[bytes]
# A pickle of the number with which PyTorch began its files before version 1.6, without the protocol.
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


def _check_not_tracing(name: str) -> None:
    if modes.trace is not None:
        modes.trace.refuse(f"{name}() would touch the file only while compiling; call it outside")


def _serialized(arrays: dict[str, Array], metadata: dict[str, str]) -> bytes:
    import safetensors.numpy

    file = io.BytesIO(safetensors.numpy.save(arrays, metadata | BLANK_CHECKSUM))
    fill_in_checksum(file)
    return file.getvalue()


def _save_file(arrays: dict[str, Array], metadata: dict[str, str], path: Path) -> None:
    import safetensors.numpy

    def write(draft: Path) -> None:
        safetensors.numpy.save_file(arrays, draft, metadata | BLANK_CHECKSUM)
        with draft.open("rb+") as file:
            fill_in_checksum(file)

    try:
        replace_file(path, write)
    except safetensors.SafetensorError as error:
        raise RuntimeError(f"cannot save to {path}: {error}") from error


def save(obj: Any, f: _File) -> None:
    """Write nested state to a path or a binary stream, as one safetensors file.

    The state is made of dicts, lists, tuples, sets, numbers, strings, None, NumPy arrays, tensors and generators.
    Tensors that share memory share it again when loaded. A save to a path that fails leaves the old file as it was.
    """
    _check_not_tracing("save")
    arrays, metadata = describe(obj)
    if not isinstance(f, str | bytes | os.PathLike):
        f.write(_serialized(arrays, metadata))
    elif (path := Path(os.fsdecode(f))).exists() and not path.is_file():
        # A pipe or a device must not be replaced.
        path.write_bytes(_serialized(arrays, metadata))
    else:
        _save_file(arrays, metadata, path)


def _destination(map_location: Any) -> str:
    """Return the device to load onto. Files name none, so all their tensors count as the CPU's."""
    if callable(map_location):
        storage = empty(0, device=CPU)
        mapped = map_location(storage, CPU)
        if mapped is None or mapped is storage:
            return CPU
        if not getattr(mapped, "is_cuda", False):
            raise NotImplementedError(
                "a map_location function must return the storage that it is given, its cuda(), or None"
            )
        return CUDA
    if isinstance(map_location, Mapping):
        return {str(source): resolve_device(target) for source, target in map_location.items()}.get(CPU, CPU)
    return CPU if map_location is None else resolve_device(map_location)


def _move(state: Any, device: str) -> None:
    """Move every tensor in a loaded state to a device. Those that share a storage go on sharing it."""
    waiting = [state]
    copies: dict[Storage, Storage] = {}
    for item in waiting:
        if isinstance(item, TensorBase) and (impl := item._impl).storage.device != device:
            if impl.storage not in copies:
                copies[impl.storage] = storage_of(moved(impl.storage.array, device), impl.storage.dtype)
            impl.storage, impl.binding = copies[impl.storage], None
        elif isinstance(item, dict | list | tuple | set):
            waiting += item.values() if isinstance(item, dict) else item


def _read(file: IO[bytes]) -> Any:
    file = file if file.seekable() else io.BytesIO(file.read())
    head = file.read(32)
    file.seek(-len(head), os.SEEK_CUR)
    # The first eight bytes of a safetensors file are a length, which can look like any other format's mark.
    if head[8:9] == b"{":
        return read_safetensors(file.read())
    if head.startswith(b"PK\x03\x04"):
        return read_archive(file)
    if _LEGACY_MAGIC in head:
        raise FormatError("it has the legacy format of PyTorch before 1.6; load and save it with a newer PyTorch")
    if len(head) <= 8:
        raise FormatError(f"it is truncated: it has only {len(head)} bytes")
    raise FormatError(f"it is neither a safetensors file nor a PyTorch zip file; it starts with {head!r}")


def load(f: _File, map_location: Any = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """Read what `save` wrote, a plain safetensors file, or a zip file from `torch.save`.

    Nothing in the file is ever run, whatever `weights_only` says. Tensors come to the CPU, unless `map_location`
    names the CUDA device. `mmap` is a hint, and is ignored.
    """
    _check_not_tracing("load")
    device = _destination(map_location)
    with open(os.fsdecode(f), "rb") if isinstance(f, str | bytes | os.PathLike) else nullcontext(f) as file:
        prefix = f"cannot load {getattr(file, 'name', 'the stream')}"
        try:
            state = _read(file)
        except FormatError as error:
            raise RuntimeError(f"{prefix}: {error}") from error.__cause__
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(f"{prefix}: {error}") from None
    if device != CPU:
        _move(state, device)
    return state
