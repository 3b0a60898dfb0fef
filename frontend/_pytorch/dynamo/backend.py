"""`torch.compile(model, backend="gradkiln")`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.aot_autograd import aot_module_simplified

from gradkiln._capture.function import is_eager_by_environment
from gradkiln._core.modes import modes
from gradkiln._pytorch.dynamo import nodes
from gradkiln._pytorch.dynamo.compiling import Roles, Split
from gradkiln._pytorch.dynamo.inputs import Input, inputs_of
from gradkiln._pytorch.dynamo.options import Options, checked_options, forget_reports, report_lacking
from gradkiln._pytorch.dynamo.overlap import Aliasing, Effects
from gradkiln._pytorch.dynamo.saving import partition
from gradkiln.runtime import collector, signals


class _Compilers:
    """What AOTAutograd calls back for one graph. It `is_traced` unless `overlap.py` has asked, within a call."""

    def __init__(self, given: Sequence[Input], options: Options, *, is_traced: bool) -> None:
        self._given = given
        self._options = options
        self._is_traced = is_traced
        context = torch._guards.TracingContext.try_get()
        code = getattr(context, "traced_code", None)
        self._name = code[0].co_qualname if code else "graph"
        # In training, the number of the forward graph's outputs that precede those which it saves.
        self._saved_from: int | None = None
        self.effects = Effects()

    def partition(self, joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **hints: Any) -> Any:
        """Return the forward and the backward graph."""
        self._saved_from = num_fwd_outputs
        modules = partition(joint, inputs, num_fwd_outputs, hints)
        if self._options.strict:
            # The backward graph is compiled only when a gradient arrives.
            report_lacking(Split(modules[0]).lacking | Split(modules[1]).lacking, self._options)
        return modules

    def forward(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        """Compile the forward graph, or the only one."""
        inputs = module.graph.find_nodes(op="placeholder")
        roles = Roles(saved=self._only_saved(module.graph))
        # AOTAutograd merges inputs that overlap and takes subclasses apart. Little is then known of any input.
        is_as_given = len(inputs) == len(self._given)
        if is_as_given:
            roles = roles._replace(names={node: each.name for node, each in zip(inputs, self._given, strict=True)})
        if self._is_traced:
            metadata = torch._guards.TracingContext.get().fw_metadata
            # No backward program writes to what was saved, so `retain_graph` always works.
            metadata.bw_donated_idxs = []
            written = [place for place, each in enumerate(metadata.input_info) if each.mutates_data]
            if is_as_given:
                roles = roles._replace(weights=self._weights(inputs, examples, metadata.static_input_indices))
            elif written:
                written = list(range(len(self._given)))
            kinds = {each.output_type for each in metadata.output_info}
            self.effects = Effects(written, bool(kinds & {OutputType.is_input, OutputType.alias_of_input}))
        return Split(module).compiled(self._name, roles, self._options)

    def _only_saved(self, graph: fx.Graph) -> set[fx.Node]:
        """Return the outputs that only the backward graph gets."""
        if self._saved_from is None:
            return set()
        outputs = graph.find_nodes(op="output")[0].args[0]
        seen = {nodes.base_of(output) for output in outputs[: self._saved_from] if nodes.is_tensor(output)}
        return set(outputs[self._saved_from :]) - seen

    def _weights(self, inputs: Sequence[fx.Node], examples: Sequence[Any], static: Sequence[int]) -> set[fx.Node]:
        """Return the parameters and the buffers that are to be frozen, which those in training are not."""
        if not self._options.freeze:
            return set()
        places = [place for place in static if nodes.is_tensor(inputs[place]) and not nodes.symbols_in(inputs[place])]
        # A part is given a new view of a complex tensor in each call.
        places = [place for place in places if not nodes.is_complex(inputs[place])]
        return {inputs[place] for place in places if self._saved_from is None or not examples[place].requires_grad}

    def backward(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        """Compile the backward graph."""
        compiled = Split(module).compiled(f"{self._name}.backward", Roles(), self._options)
        return torch._dynamo.disable(compiled)  # type: ignore[no-any-return]


def _through_aot_autograd(module: fx.GraphModule, examples: Sequence[Any], compilers: _Compilers) -> Callable[..., Any]:
    with signals.deferred(), collector.paused_if_alone(), signals.allowed():
        compiled: Callable[..., Any] = aot_module_simplified(
            module,
            examples,
            fw_compiler=compilers.forward,
            bw_compiler=torch._dynamo.disable(compilers.backward),
            partition_fn=compilers.partition,
            keep_inference_input_mutations=True,
        )
    return compiled


def compile_fx_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph that Dynamo has captured, and its backward graph.

    With the option `freeze`, parameters and buffers are folded and packed. With `strict`, an op that gradkiln lacks is
    an error, and does not run in PyTorch.
    """
    checked = checked_options(mode, options)
    if is_eager_by_environment():
        return module.forward  # type: ignore[no-any-return]
    if any(isinstance(example, list | tuple | dict) for example in examples):
        again = functools.partial(compile_fx_graph, mode=mode, options=options)
        return flatten_graph_inputs(module, examples, again)  # type: ignore[no-any-return]
    given = inputs_of(module, examples)
    compilers = _Compilers(given, checked, is_traced=torch._guards.TracingContext.try_get() is not None)
    compiled = _through_aot_autograd(module, examples, compilers)

    def compile_for(inputs: Sequence[Any]) -> Callable[..., Any]:
        return _through_aot_autograd(module, inputs, _Compilers(given, checked, is_traced=False))

    if compilers.effects.written:
        compiled = Aliasing(module, compilers.effects, examples, compiled, compile_for, checked).call

    def call(*inputs: Any) -> Any:
        return module(*inputs) if modes.eager else compiled(*inputs)

    return call


# `torch.compiler.reset()` calls it.
vars(compile_fx_graph)["reset"] = forget_reports
