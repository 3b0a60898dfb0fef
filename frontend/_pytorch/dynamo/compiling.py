"""From one graph of ATen ops to the function that AOTAutograd calls."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from torch import fx

from gradkiln._pytorch.dynamo import nodes
from gradkiln._pytorch.dynamo.memory import through_real_views
from gradkiln._pytorch.dynamo.options import Options, report_lacking
from gradkiln._pytorch.dynamo.part import Part, Refused, Signature
from gradkiln._pytorch.dynamo.recording import Bounds
from gradkiln._pytorch.dynamo.splitting import Piece, Splitter
from gradkiln._pytorch.graph import Graph
from gradkiln._pytorch.reading.locations import location_of
from gradkiln._pytorch.reading.reader import read
from gradkiln.ir.graph import Location
from gradkiln.ir.sizes import UNBOUNDED


class Roles(NamedTuple):
    """What is known of a graph's inputs and outputs.

    The inputs in `weights` may be frozen. Only the backward graph gets the `saved` outputs.
    """

    names: Mapping[fx.Node, str] = {}
    weights: Container[fx.Node] = ()
    saved: Container[fx.Node] = ()


class Split:
    """A graph in parts, each of which has been read. `lacking` is what PyTorch runs, with a line that uses it."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._written = nodes.written_in(module.graph)
        # Only reading a piece shows what gradkiln lacks. The graph is then cut again, around that.
        reasons: dict[fx.Node, str] = {}
        while True:
            self._splitter = Splitter(module, reasons)
            pieces = self._splitter.pieces
            readings = {stage: read(piece.module, for_dynamo=True) for stage, piece in pieces.items()}
            found = {pieces[n].origins[node]: why for n, each in readings.items() for node, why in each.lacking.items()}
            if not found:
                break
            assert not found.keys() <= reasons.keys()
            reasons |= found
        self._graphs: dict[int, Graph] = {stage: reading.graph for stage, reading in readings.items()}
        self.lacking: dict[str, Location | None] = {}
        for node, why in reasons.items():
            self.lacking.setdefault(why, location_of(node))

    def compiled(self, name: str, roles: Roles, options: Options) -> Callable[[list[Any]], Any]:
        """Return the function that runs the graph. Its parts are compiled when they are first called."""
        report_lacking(self.lacking, options)
        parts = {}
        for stage, piece in self._splitter.pieces.items():
            places = {node: place for place, node in enumerate(piece.inputs)}
            written = nodes.written_in(piece.module.graph)
            signature = Signature(
                name=name if len(self._graphs) == 1 else f"{name}.part{stage}",
                input_names=[roles.names.get(node, node.name) for node in piece.inputs],
                bounds=_bounds(piece),
                written=[places[piece.origins[node]] for node in written],
                weights=[places[node] for node in piece.inputs if node in roles.weights and node not in self._written],
                internal=[node in roles.saved for node in piece.outputs],
            )
            parts[stage] = _as_function(Part(self._graphs[stage], signature), piece.module, options)
        forward = self._splitter.joined(parts).forward

        def run(arguments: list[Any]) -> Any:
            results = forward(*arguments)
            arguments.clear()
            return results

        # AOTAutograd then passes one list, and holds no other reference to what was saved for a backward graph.
        vars(run)["_boxed_call"] = True
        return run


def _as_function(part: Part, module: fx.GraphModule, options: Options) -> Callable[..., Any]:
    """Return a target for an FX node. If the part is refused, PyTorch runs its `module`."""
    is_refused, run = False, through_real_views(part.run, module.graph)

    def gradkiln_part(values: tuple[Any, ...], tensors: tuple[Any, ...]) -> Any:
        nonlocal is_refused
        if not is_refused:
            try:
                return run(values, tensors)
            except Refused as error:
                report_lacking({f"the ops around one that it refuses ({error})": None}, options)
                is_refused = True
        return module(*values, *tensors)

    return gradkiln_part


def _bounds(piece: Piece) -> list[Bounds]:
    """Return what PyTorch has proved of each of a piece's symbols, which are its first inputs."""
    found = []
    for symbol, node in zip(piece.symbols, piece.module.graph.nodes, strict=False):
        known = nodes.fake(node).node.shape_env.var_to_range.get(symbol)
        ends = (known.lower, known.upper) if known is not None and known.is_int else (0, UNBOUNDED)
        found.append((int(max(ends[0], 0)), int(min(ends[1], UNBOUNDED))))
    return found
