"""From a finished graph to native code. It needs no tracer and no guards, so the graph may come from anywhere."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from gradkiln._backend.devices import BACKENDS, HOST, on_host, storage_of
from gradkiln._backend.interface import Runner
from gradkiln.ir.graph import Graph, Value
from gradkiln.runtime.storage import CPU, Storage

# The device of each value that does not lie on the host.
Placement = Mapping[Value, str]


def device_for(placement: Placement) -> str:
    """Return the one device on which all of a graph runs."""
    return next(iter(placement.values()), CPU)


def compile_graph(graph: Graph, placement: Placement | None = None) -> Runner:
    """Return the function that runs `graph` on the inputs at some addresses and at some sizes, and gives its outputs.

    If any value has a `placement`, the graph runs on that device, and the other inputs and outputs are copied.
    """
    if not placement:
        return HOST.compile(graph)
    run = BACKENDS[device_for(placement)].compile(graph)
    host_inputs = frozenset(number for number, value in enumerate(graph.inputs) if value not in placement)
    host_outputs = [number for number, value in enumerate(graph.outputs) if value not in placement]

    def run_and_fetch(addresses: Sequence[int], sizes: Sequence[int] = (), _: Container[int] = ()) -> list[Storage]:
        results = run(addresses, sizes, host_inputs)
        for number in host_outputs:
            results[number] = storage_of(on_host(results[number].array), results[number].dtype)
        return results

    return run_and_fetch
