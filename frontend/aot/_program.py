"""A loaded artifact: calling its entry points, and reading and replacing its state."""

from __future__ import annotations

import contextlib
import operator
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from gradkiln._backend.devices import HOST, backend_of, on_host
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.pytorch import refuse_pytorch
from gradkiln._core.tensors import new_tensor
from gradkiln._ops.creation import adopt, from_numpy
from gradkiln._tensor import Tensor
from gradkiln.aot._loaded import LoadedArtifact, load_on_device
from gradkiln.aot._trees import collect, unflatten
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.ops.movement import strided
from gradkiln.ir.printer import counted
from gradkiln.ir.types import Array, Shape
from gradkiln.runtime import locks, signals
from gradkiln.runtime.artifact.container import ArtifactError, seal, unseal
from gradkiln.runtime.artifact.contents import read_artifact, write_artifact
from gradkiln.runtime.artifact.manifest import Entry, Port
from gradkiln.runtime.artifact.shapes import Fitter, spell_sizes, spell_type
from gradkiln.runtime.cuda.driver import OutOfMemoryError
from gradkiln.runtime.storage import CPU

_FREELY = contextlib.nullcontext()
# The elements of an integer argument.
_NO_ELEMENTS = np.empty(0, np.uint8)


def _as_array(value: Any) -> Array:
    value = adopt(value)
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def _share_memory(a: Any, b: Any) -> bool:
    return backend_of(a) is backend_of(b) and backend_of(a).overlaps(a, b)


def _spelled(dtype: object, shape: Iterable[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _type_under(arrays: Mapping[str, Array], name: str) -> str:
    return _spelled(arrays[name].dtype.name, arrays[name].shape) if name in arrays else "nothing"


def _refuse_tracing() -> None:
    if modes.trace is not None:
        modes.trace.refuse("a loaded program cannot become part of a compiled function; call it outside")


class EntryPoint:
    """One callable of a program. Results are tensors if any argument is one, and otherwise NumPy arrays."""

    def __init__(self, entry: Entry, loaded: LoadedArtifact) -> None:
        self._entry, self._loaded = entry, loaded
        self._run, evaluate = loaded.load(entry)
        self._fitter = Fitter(entry, evaluate)
        self._types = [port.type for port in entry.inputs]
        self._written = [number for number, port in enumerate(entry.inputs) if port.written]
        owned = loaded.addresses
        self._addresses = [0 if b.kind == "argument" else owned[b.kind][b.number] + b.offset for b in entry.bindings]
        self._arguments = [(place, b.number) for place, b in enumerate(entry.bindings) if b.kind == "argument"]
        is_shared = any(other.writes_state for other in loaded.contents.manifest.entries)
        self._takes_turns = is_shared or bool(self._written)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name}: {spell_type(port)}" for port in self._entry.inputs)
        return f"{self._entry.name}({inputs}) -> {', '.join(map(spell_type, self._entry.outputs)) or 'None'}"

    def _checked(self, value: Any, number: int, shapes: list[Shape]) -> Any:
        """Check an argument against its port, and add its shape. Return its elements, on the device where they are."""
        type, port = self._types[number], self._entry.inputs[number]
        name = self._entry.name
        if port.is_number:
            if isinstance(value, bool) or not isinstance(value, int | np.integer):
                raise TypeError(f"{name}: expected {port.name} to be an int, but got {reprlib.repr(value)}")
            shapes.append((operator.index(value),))
            return _NO_ELEMENTS
        if isinstance(value, Tensor) and (device := value._impl.storage.device) != CPU:
            if device != self._loaded.backend.device:
                raise RuntimeError(f"{name}: {port.name} is on {device}, but the program was loaded for the CPU")
            data = value._impl.storage.read(value._impl.layout)
            dtype, shape = value.dtype.numpy, tuple(value.shape)
        else:
            data = _as_array(value)
            if isinstance(value, int | float) and np.can_cast(data.dtype, type.dtype.numpy, "same_kind"):
                data = np.array(value, type.dtype.numpy)
            dtype, shape = data.dtype, data.shape
            if port.written and not (isinstance(value, Tensor | np.ndarray) and data.flags.writeable):
                refuse_pytorch(value, f"{name} writes to {port.name}, which")
                raise ValueError(f"{name} writes to {port.name}, which must be a writable array or tensor")
        is_alike = dtype == type.dtype.numpy or dtype.name == type.dtype.name
        if not is_alike or (len(shape) != len(type.shape) if port.axes else shape != type.shape):
            expected, got = _spelled(type.dtype.name, spell_sizes(port)), _spelled(dtype.name, shape)
            problem = f"expected {port.name} to be {expected}, but got {got}"
            raise (ValueError if is_alike else TypeError)(f"{name}: {problem}")
        shapes.append(shape)
        return data

    def _prepare_writes(self, values: list[Any], arrays: list[Any]) -> None:
        """Check that the arguments to be written alias no other, and let autograd save their old values."""
        ports: tuple[Port, ...] = self._entry.inputs
        for number in self._written:
            for other, array in enumerate(arrays):
                if other != number and _share_memory(array, arrays[number]):
                    names = f"{ports[number].name}, which must not share memory with {ports[other].name}"
                    raise ValueError(f"{self._entry.name} writes to {names}")
            if isinstance(values[number], Tensor):
                values[number]._impl.storage.before_write()

    def __call__(self, *args: Any) -> Any:
        """Run on tensors or arrays of the exported types."""
        _refuse_tracing()
        entry = self._entry
        count = len(entry.arguments.items)
        if len(args) != count:
            raise TypeError(f"{self!r} takes {counted(count, 'argument')}, but got {len(args)}")
        values: list[Any] = []
        for place, (tree, arg) in enumerate(zip(entry.arguments.items, args, strict=True)):
            collect(tree, arg, f"args[{place}]", values)
        shapes: list[Shape] = []
        given = [self._checked(value, number, shapes) for number, value in enumerate(values)]
        _, sizes, shapes = self._fitter.fit(shapes)
        self._prepare_writes(values, given)
        backends = [backend_of(data) for data in given]
        arrays = [backend.contiguous(data) for backend, data in zip(backends, given, strict=True)]
        addresses = self._addresses.copy()
        host_inputs = []
        for place, number in self._arguments:
            addresses[place] = backends[number].address(arrays[number])
            if backends[number] is HOST:
                host_inputs.append(place)
        turn, whole = (locks.turn(), signals.deferred()) if self._takes_turns else (_FREELY, _FREELY)
        with turn, whole:
            storages, final_sizes = self._run(addresses, sizes, host_inputs)
            for number in self._written:
                if arrays[number] is not given[number]:
                    backends[number].assign(given[number], arrays[number])
        outputs = zip(storages, self._fitter.outputs(final_sizes) if final_sizes else shapes, strict=True)
        results: list[Any]
        if any(backend is not HOST for backend in backends):
            results = [new_tensor(TensorImpl.new_base(storage, dense(shape), None)) for storage, shape in outputs]
        else:
            results = [on_host(storage.array).reshape(shape) for storage, shape in outputs]
            if any(isinstance(value, Tensor) for value in values):
                results = [from_numpy(array) for array in results]
        return unflatten(entry.result, iter(results))


class Program:
    """Entry points and the state that they share. Each load has its own state, and never changes the file.

    `entries` are their names, `target` is the code that was chosen, and `frozen` names the state that became constant.
    """

    def __init__(self, path: str | os.PathLike[str], device: Any = None) -> None:
        self._contents = contents = read_artifact(Path(path))
        self._loaded = load_on_device(Path(path), contents, device)
        self.target, self.frozen = self._loaded.target, contents.manifest.frozen
        entries = self._loaded.contents.manifest.entries
        try:
            self._entries = {entry.name: EntryPoint(entry, self._loaded) for entry in entries}
        except OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, KeyError) as error:
            raise ArtifactError(f"cannot load {path}: its code does not link: {error}") from None
        self.entries = tuple(self._entries)

    def __repr__(self) -> str:
        return f"<Program for {self.target}: {'; '.join(map(repr, self._entries.values()))}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> EntryPoint:
        if name not in self._entries:
            raise KeyError(f"there is no entry point {name!r}; there are {', '.join(map(repr, self._entries))}")
        return self._entries[name]

    def __call__(self, *args: Any) -> Any:
        """Call the only entry point."""
        if len(self.entries) > 1:
            choices = ", ".join(f"program[{name!r}]" for name in self.entries)
            raise TypeError(f"the program has several entry points; call one of {choices}")
        return self._entries[self.entries[0]](*args)

    def _view(self, name: str, block: Array | None = None) -> Array:
        view = self._contents.manifest.views[name]
        block = self._contents.state[view.block] if block is None else block
        return strided(block, Layout(view.shape, view.strides, view.offset))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Program cannot be copied or pickled; save() it, and load that")

    def _names(self, within: str | None) -> dict[str, str]:
        """Return the full name of each tensor of the state, by its name within a module."""
        manifest = self._contents.manifest
        prefix = f"{within}." if within else ""
        everything = (*manifest.views, *manifest.frozen, *manifest.unused)
        names = {name.removeprefix(prefix): name for name in everything if name.startswith(prefix)}
        if within and not names:
            raise KeyError(f"there is no state within {within!r}; the names are {reprlib.repr(everything)}")
        return names

    def state_dict(self, within: str | None = None) -> dict[str, Tensor]:
        """Return a copy of each tensor of the state that is not frozen. `within` keeps one module's, by its names."""
        _refuse_tracing()
        views, names = self._contents.manifest.views, self._names(within)
        with self._loaded.state(changes=False):
            return {key: from_numpy(self._view(name).copy()) for key, name in names.items() if name in views}

    def _converted(self, name: str, value: Any) -> Array:
        view, array = self._view(name), _as_array(value)
        # Floats of any width serve, as in a module's `load_state_dict`.
        are_floats = "float" in array.dtype.name and "float" in view.dtype.name
        fits = are_floats or np.can_cast(array.dtype, view.dtype, "same_kind")
        if array.shape != view.shape or not fits:
            expected, given = (_spelled(x.dtype.name, x.shape) for x in (view, array))
            raise RuntimeError(f"expected the state {name!r} to be {expected}, but got {given}")
        return array.astype(view.dtype, copy=False)

    def _check_ties(self, arrays: Mapping[str, Array]) -> None:
        """Refuse different values for tensors that share memory, since one would be lost."""
        views = self._contents.manifest.views
        for block, count in Counter(views[name].block for name in arrays).items():
            if count > 1:
                trial = self._contents.state[block].copy()
                names = [name for name in arrays if views[name].block == block]
                for name in names:
                    self._view(name, trial)[...] = arrays[name]
                if any(self._view(name, trial).tobytes() != arrays[name].tobytes() for name in names):
                    raise RuntimeError(f"{names} share memory, but their new values differ; give only one of them")

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, within: str | None = None) -> None:
        """Replace the state, or that `within` one module, by tensors, arrays or numbers.

        Unless `strict`, some may be left out. A frozen or unknown name is an error, and an error changes nothing.
        """
        _refuse_tracing()
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected a dict, but got {type(state_dict).__name__}; load_state reads a file")
        views, names = self._contents.manifest.views, self._names(within)
        if unknown := [key for key in state_dict if key not in names]:
            raise RuntimeError(f"the program has no state {unknown}; it has {reprlib.repr(list(names))}")
        if frozen := [key for key in state_dict if names[key] in self.frozen]:
            raise RuntimeError(f"{reprlib.repr(frozen)} cannot be replaced, being frozen; export without freeze")
        if strict and (missing := [key for key, name in names.items() if name in views and key not in state_dict]):
            raise RuntimeError(f"the state {missing} is missing; pass strict=False to replace only a part")
        arrays = {names[key]: self._converted(names[key], x) for key, x in state_dict.items() if names[key] in views}
        self._check_ties(arrays)
        with self._loaded.state(changes=True):
            for name, array in arrays.items():
                self._view(name)[...] = array

    def set_learning_rate(self, lr: float, group: int | None = None) -> None:
        """Set the rate of every group of parameters, or of one by its number."""
        rates = self._contents.manifest.rates
        if not rates:
            raise RuntimeError("the program has no learning rate, since no entry point steps an optimizer")
        if group is not None and not 0 <= group < len(rates):
            raise IndexError(f"there is no group {group}; the program has {len(rates)}")
        if not float(lr) >= 0:
            raise ValueError(f"invalid lr: {lr}")
        chosen = rates if group is None else [rates[group]]
        names = [name for name in chosen if name]
        if len(names) < len(chosen):
            raise RuntimeError("a learning rate is a tensor that is frozen or unused, and so cannot be set")
        self.load_state_dict({name: np.full(self._view(name).shape, float(lr)) for name in names}, strict=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole artifact with its present state, atomically. `path` may be the file that was loaded."""
        with self._loaded.state(changes=False):
            write_artifact(self._contents, Path(path))

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Write only the state, atomically, as the safetensors file that the C interface also reads and writes."""
        with self._loaded.state(changes=False):
            seal(self._contents.named_state()).write(Path(path))

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Replace all the state by what `save_state` wrote, here or in C."""
        try:
            saved = unseal(Path(path))
        except ArtifactError as error:
            raise ArtifactError(f"cannot load {path}: {error}") from None
        own = self._contents.named_state()
        for name in own | saved:
            expected, found = _type_under(own, name), _type_under(saved, name)
            if expected != found:
                problem = f"this program has {expected} under {name!r}, and the file has {found}"
                raise ArtifactError(f"cannot load {path}: it is not this program's state; {problem}")
        with self._loaded.state(changes=True):
            for name, block in own.items():
                block[...] = saved[name]
