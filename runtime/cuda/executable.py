"""Runs a program on the device: one upload of its table of addresses, and then its CUDA graphs."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Container, Sequence

import numpy as np

from gradkiln.runtime.cuda.driver import Launch, driver
from gradkiln.runtime.cuda.memory import Block, uploaded
from gradkiln.runtime.cuda.program import BASE_SHIFT, STATUS_WORDS, DeviceProgram
from gradkiln.runtime.program import checked_steps
from gradkiln.runtime.storage import address_of

# An input on the host of at most this size, such as a learning rate, travels within the table.
_INLINE_BYTES = 8
# Fewer kernels than this are launched one by one, and not as a CUDA graph.
_FEWEST_RECORDED = 3


class _Shared:
    # The one arena, which grows to the largest need. Programs run one after another.
    arena: Block | None = None


def _arena(nbytes: int) -> int:
    if _Shared.arena is None or _Shared.arena.nbytes < nbytes:
        _Shared.arena = None
        _Shared.arena = Block(nbytes)
    return _Shared.arena.address


class DeviceExecutable:
    """A loaded program. A call returns once its checks have passed, and the rest of it may still be running."""

    def __init__(self, program: DeviceProgram) -> None:
        self.program = program._replace(constants=())
        self._constants = list(map(uploaded, program.constants))
        words = STATUS_WORDS + len(program.inputs) + len(program.results) + len(program.constants) + 1
        self._pack = struct.Struct(f"{words}Q").pack
        self._table = Block(8 * words + _INLINE_BYTES * len(program.inputs))
        launches = []
        for number, step in enumerate(program.steps, 1):
            function = driver().function(program.modules[step.symbol])
            references = [((STATUS_WORDS + base) << BASE_SHIFT) + offset for base, offset in step.references]
            launches.append(Launch(function, step.tasks, step.parts, [self._table.address, number, *references]))
        # Every write to state comes after the last check, so a failure need only keep the second part from starting.
        self._checked = checked_steps(program.steps)
        self._parts = [self._prepared(launches[: self._checked]), self._prepared(launches[self._checked :])]
        self._inline = self._table.address + 8 * words

    def _prepared(self, launches: Sequence[Launch]) -> list[Callable[[], None]]:
        if len(launches) < _FEWEST_RECORDED:
            return [functools.partial(driver().launch, launch) for launch in launches]
        graph = driver().record(launches)
        weakref.finalize(self, driver().forget, graph).atexit = False
        return [functools.partial(driver().replay, graph)]

    def run(self, inputs: Sequence[int], on_host: Container[int] = ()) -> list[Block]:
        """Run on the inputs at these addresses, and return the results. Those numbered `on_host` are copied."""
        device, program = driver(), self.program
        addresses = list(inputs)
        from_host = [number for number in range(len(inputs)) if number in on_host] if on_host else []
        inline = bytearray()
        staged, written = [], []
        with device.lock:
            for number in from_host:
                nbytes, is_written = program.inputs[number]
                if nbytes <= _INLINE_BYTES:
                    addresses[number] = self._inline + len(inline)
                    inline += ctypes.string_at(inputs[number], nbytes).ljust(_INLINE_BYTES)
                else:
                    staged.append(Block(nbytes))
                    addresses[number] = staged[-1].address
                    device.upload(addresses[number], inputs[number], nbytes)
                if is_written:
                    written.append((inputs[number], addresses[number], nbytes))
            results = [Block(type.nbytes) for type in program.results]
            owned = (block.address for block in (*results, *self._constants))
            table = self._pack(0, 0, *addresses, *owned, _arena(program.arena_bytes)) + inline
            device.upload(self._table.address, table, len(table))
            for start in self._parts[0]:
                start()
            if self._checked:
                status = np.zeros(STATUS_WORDS, np.int64)
                device.download(address_of(status), self._table.address, status.nbytes)
                if status[0] and (failure := program.steps[status[0] - 1].failure):
                    raise failure.exception(int(status[1]))
            for start in self._parts[1]:
                start()
            for copy in written:
                device.download(*copy)
        return results
