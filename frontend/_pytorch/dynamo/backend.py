"""`torch.compile(model, backend="gradkiln")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_module_simplified

from gradkiln._capture.function import is_eager_by_environment
from gradkiln._core.modes import modes
from gradkiln._pytorch.dynamo import nodes
from gradkiln._pytorch.dynamo.compiling import Roles, Split
from gradkiln._pytorch.dynamo.options import Options, checked_options, forget_reports, report_lacking
from gradkiln._pytorch.dynamo.overlap import Aliasing
from gradkiln._pytorch.dynamo.saving import partition
from gradkiln.runtime import collector, signals


class _Compilers:
    """What AOTAutograd calls back for one graph. It `is_guarded` if Dynamo is tracing, and will check each call."""

    def __init__(self, module: fx.GraphModule, options: Options, *, is_guarded: bool) -> None:
        self._options = options
        self._is_guarded = is_guarded
        context = torch._guards.TracingContext.try_get()
        code = getattr(context, "traced_code", None)
        self._name = code[0].co_qualname if code else "graph"
        self._input_names = [_readable(node.name) for node in module.graph.find_nodes(op="placeholder")]
        self._saved_from: int | None = None
        # The places of the inputs that the graph may write to.
        self.written: Sequence[int] = ()

    def partition(self, joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **hints: Any) -> Any:
        self._saved_from = num_fwd_outputs
        modules = partition(joint, inputs, num_fwd_outputs, hints)
        if self._options.strict:
            # The backward graph is compiled only when a gradient arrives.
            report_lacking(Split(modules[0]).lacking | Split(modules[1]).lacking, self._options)
        return modules

    def forward(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        inputs = module.graph.find_nodes(op="placeholder")
        names = dict(zip(inputs, self._input_names, strict=True)) if len(inputs) == len(self._input_names) else {}
        if self._is_guarded:
            metadata = torch._guards.TracingContext.get().fw_metadata
            self._note_writes(metadata.input_info)
            # No backward program writes to what was saved, so `retain_graph` always works.
            metadata.bw_donated_idxs = []
        (output,) = module.graph.find_nodes(op="output")
        seen = len(output.args[0]) if self._saved_from is None else self._saved_from
        saved = set(output.args[0][seen:]) - {nodes.base_of(x) for x in output.args[0][:seen] if nodes.is_tensor(x)}
        # A negated view is read wrongly by its address.
        guarded = {
            node for node in inputs if self._is_guarded and nodes.is_tensor(node) and not nodes.fake(node).is_neg()
        }
        roles = Roles(names, guarded, self._weights(inputs, examples) & guarded, saved)
        return Split(module).compiled(self._name, roles, self._options)

    def _note_writes(self, inputs: Sequence[Any]) -> None:
        self.written = [place for place, each in enumerate(inputs) if each.mutates_data]
        if self.written and len(inputs) != len(self._input_names):
            # AOTAutograd has merged the inputs that overlap, or taken subclasses apart.
            self.written = range(len(self._input_names))

    def _weights(self, inputs: Sequence[fx.Node], examples: Sequence[Any]) -> set[fx.Node]:
        """Return the parameters and the buffers that are to be frozen, which those in training are not."""
        if not (self._options.freeze and self._is_guarded):
            return set()
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        places = [place for place in static if nodes.is_tensor(inputs[place]) and not nodes.symbols_in(inputs[place])]
        return {inputs[place] for place in places if self._saved_from is None or not examples[place].requires_grad}

    def backward(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        compiled = Split(module).compiled(f"{self._name}.backward", Roles(), self._options)
        return torch._dynamo.disable(compiled)  # type: ignore[no-any-return]


def _readable(name: str) -> str:
    """Shorten Dynamo's name of an input, such as `l_self_modules_head_parameters_bias_`."""
    for noise in ("_modules_", "_parameters_", "_buffers_"):
        name = name.replace(noise, ".")
    return name.removeprefix("l_").removesuffix("_")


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
    compilers = _Compilers(module, checked, is_guarded=torch._guards.TracingContext.try_get() is not None)
    compiled = _through_aot_autograd(module, examples, compilers)

    def compile_for(inputs: Sequence[Any]) -> Callable[..., Any]:
        return _through_aot_autograd(module, inputs, _Compilers(module, checked, is_guarded=False))

    if compilers.written:
        compiled = Aliasing(module, compilers.written, examples, compiled, compile_for).call

    def call(*inputs: Any) -> Any:
        return module(*inputs) if modes.eager else compiled(*inputs)

    return call


# `torch.compiler.reset()` calls it.
vars(compile_fx_graph)["reset"] = forget_reports
