"""Chooses among an artifact's targets, and puts its code and its state on the CPU or the CUDA device."""

from __future__ import annotations

import abc
import contextlib
import warnings
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from gradkiln._backend.devices import BACKENDS
from gradkiln._backend.interface import Backend
from gradkiln._ops.devices import resolve_device
from gradkiln.ir.types import TensorType
from gradkiln.runtime import locks
from gradkiln.runtime.artifact.container import ArtifactError
from gradkiln.runtime.artifact.contents import Contents
from gradkiln.runtime.artifact.faults import may_be_miscompiled
from gradkiln.runtime.artifact.manifest import Binding, Entry
from gradkiln.runtime.artifact.shapes import EntryRunner, Evaluator, Values, sized_shape
from gradkiln.runtime.cuda.driver import driver
from gradkiln.runtime.cuda.program import DeviceProgram
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.program import Program, Step, checked_steps
from gradkiln.runtime.size_program import NO_SIZES
from gradkiln.runtime.storage import CPU, CUDA, Storage
from gradkiln.runtime.targets import GPU_TARGETS, requested_target, runnable_targets

# The stack frames between the warning below and the caller of `load`.
_FRAMES_TO_CALLER = 6


def _widest_target(path: Path, available: Sequence[str], runnable: Sequence[str], hardware: str) -> str:
    if usable := [name for name in runnable if name in available]:
        return usable[-1]
    raise ArtifactError(
        f"cannot load {path}: it has code for {', '.join(available)}, but this {hardware} runs only "
        f"{', '.join(runnable)}; rebuild it with `gradkiln compile {path} --target {runnable[-1]}`"
    )


def _trusted_code(path: Path, contents: Contents, runnable: Sequence[str]) -> tuple[Contents, str]:
    """Choose a target. If its code may be miscompiled, compile it again, take a narrower one, or else warn."""
    target = _widest_target(path, contents.manifest.targets, runnable, "processor")
    if not may_be_miscompiled(contents, target):
        return contents, target
    # Imported here so that other artifacts load without the compiler.
    from gradkiln.aot._recompiling import recompiled

    try:
        return recompiled(contents, target), target
    except ArtifactError as error:
        if narrower := [name for name in runnable if name in contents.code and name != target]:
            return contents, narrower[-1]
        warnings.warn(
            f"{path} may give wrong results: {contents.manifest.producer} could miscompile its {target} code, which "
            f"cannot be made anew because {error}. Export it again from its source",
            RuntimeWarning,
            stacklevel=_FRAMES_TO_CALLER,
        )
        return contents, target


def _may_be_written(entry: Entry, binding: Binding) -> bool:
    if binding.kind == "argument":
        return entry.inputs[binding.number].written
    return binding.kind == "state" and entry.writes_state


def _steps_before_writes(entry: Entry, steps: Sequence[Step]) -> int:
    """Return how many of the first steps surely write to no state or argument. Those up to the last check never do."""
    written = {number for number, binding in enumerate(entry.bindings) if _may_be_written(entry, binding)}
    may_write = [any(base in written for base, _ in step.references) for step in steps]
    checked = checked_steps(steps)
    return may_write.index(True, checked) if any(may_write[checked:]) else len(steps)


class LoadedArtifact(abc.ABC):
    """The state and the constants of an artifact on a device, at `addresses`. The CPU works in the mapped file."""

    backend: Backend

    def __init__(self, contents: Contents, target: str) -> None:
        self.contents, self.target = contents, target
        self._data = {
            "state": [self.backend.from_host(array) for array in contents.state],
            "constant": [self.backend.from_host(array) for array in contents.constants],
        }
        self.addresses = {kind: list(map(self.backend.address, blocks)) for kind, blocks in self._data.items()}

    @abc.abstractmethod
    def load(self, entry: Entry) -> tuple[EntryRunner, Evaluator]:
        """Return what runs an entry point, and what tells its sizes."""

    @contextlib.contextmanager
    def state(self, *, changes: bool) -> Iterator[None]:
        """Hold calls off while `contents.state` mirrors the device. If the block `changes` it, copy it back."""
        pairs = zip(self.contents.state, self._data["state"], strict=True)
        copies = [(array, data) for array, data in pairs if data is not array]
        with locks.turn():
            for array, data in copies:
                array[...] = self.backend.to_host(data)
            yield
            if changes:
                for array, data in copies:
                    self.backend.assign(data, array)


class _OnCpu(LoadedArtifact):
    backend = BACKENDS[CPU]

    def __init__(self, path: Path, contents: Contents) -> None:
        runnable = runnable_targets(extended=True)
        if limit := requested_target():
            runnable = runnable[: runnable.index(limit) + 1]
        contents, target = _trusted_code(path, contents, runnable)
        super().__init__(contents, target)

    def load(self, entry: Entry) -> tuple[EntryRunner, Evaluator]:
        types = tuple(TensorType(port.type.dtype, sized_shape(port)) for port in entry.outputs)
        code = self.contents.code[self.target]
        steps = entry.steps[self.target]
        harmless = _steps_before_writes(entry, steps)
        sizes, work = entry.sizes.get(self.target, NO_SIZES), entry.work.get(self.target, 0)
        flow = entry.flows.get(self.target)
        program = Program(
            *code, steps, len(entry.bindings), types, (), entry.arena_bytes, "", harmless, (), sizes, work, flow
        )
        executable = Executable(program)
        is_sized_by_data = any(port.is_sized_by_data for port in entry.outputs)

        def run(addresses: Sequence[int], sizes: Sequence[int], _: Container[int]) -> tuple[list[Storage], Values]:
            values: list[int] = []
            return executable.run(addresses, sizes, values if is_sized_by_data else None), values

        return run, executable.values


class _OnCuda(LoadedArtifact):
    backend = BACKENDS[CUDA]

    def __init__(self, path: Path, contents: Contents) -> None:
        # "sm_86" needs compute capability (8, 6).
        runnable = [name for name in GPU_TARGETS if divmod(int(name.removeprefix("sm_")), 10) <= driver().capability]
        target = _widest_target(path, contents.manifest.targets, runnable or GPU_TARGETS[:1], "device")
        super().__init__(contents, target)

    def load(self, entry: Entry) -> tuple[EntryRunner, Evaluator]:
        if entry.symbols or entry.flows:
            # Imported here so that other artifacts load without the compiler.
            from gradkiln.aot._recompiling import compiled_from_ir

            return compiled_from_ir(self.contents, entry, self.backend)
        modules = msgspec.json.decode(self.contents.code[self.target][0], type=dict[str, str])
        inputs = tuple((b.nbytes, b.kind == "argument" and entry.inputs[b.number].written) for b in entry.bindings)
        types = tuple(port.type for port in entry.outputs)
        program = DeviceProgram(modules, entry.steps[self.target], inputs, types, (), entry.arena_bytes)
        run = self.backend.load(program)
        return lambda *arguments: (run(*arguments), ()), lambda sizes: ()


def load_on_device(path: Path, contents: Contents, device: Any) -> LoadedArtifact:
    """Load onto the device that the user names. The default is the CPU, unless there is code only for CUDA."""
    if device is None:
        device = CUDA if set(contents.manifest.targets) <= set(GPU_TARGETS) else CPU
    if resolve_device(device) == CUDA:
        return _OnCuda(path, contents)
    return _OnCpu(path, contents)
