"""`gradkiln dump`: shows what a program has become after a stage of the compiler."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gradkiln._capture.capture import Capture
from gradkiln._capture.entry import capture_call
from gradkiln._tensor import Tensor
from gradkiln.aot._keywords import plain_call
from gradkiln.aot._plan import plan_of_artifact
from gradkiln.aot._pytorch_models import entry_specs
from gradkiln.cli.errors import CommandError
from gradkiln.cli.loading import PythonTarget, architecture, chosen_entry, load_target, refuse_overwriting
from gradkiln.cli.onnx import is_onnx
from gradkiln.debug._dump.data import stage_data
from gradkiln.debug._dump.differentiating import with_backward
from gradkiln.debug._dump.dot import format_dot
from gradkiln.debug._dump.page import format_page
from gradkiln.debug._dump.stages import Stages
from gradkiln.debug._dump.symbolic import with_symbols
from gradkiln.debug._dump.text import coloured, difference
from gradkiln.ir.graph import Graph
from gradkiln.passes.backward import backward
from gradkiln.runtime.files import replace_file

FORMATS = "text", "json", "dot", "html"


def _traced(found: PythonTarget, options: Namespace) -> dict[str, Graph]:
    # The weights of PyTorch's models come with flags of their own, which may freeze some.
    if is_onnx(options.target) or (found.is_imported and not options.backward):
        found.obj.requires_grad_(options.backward)

    def trace(entries: Mapping[str, Any]) -> Capture:
        name = chosen_entry(list(entries), options.entry if isinstance(found.obj, dict) else None)
        (spec,) = entry_specs({name: entries[name]})
        for path, example in spec.inputs:
            if isinstance(example, Tensor):
                example.name = path

        def around(function: Callable[..., Any]) -> Callable[..., Any]:
            function = with_backward(function, spec.examples) if options.backward else function
            return with_symbols(function, spec) if spec.varying.roots else function

        return capture_call(*plain_call(spec.function, spec.examples), around=around)

    capture = found.traced(trace)
    return {"trace": capture.forward_graph(), "backward": capture.graph}


def _stages(options: Namespace) -> Stages:
    arch = architecture(options, options.after == "ptx")
    found = load_target(options.target, options.input, options.dims)
    refuse_overwriting(
        options.output, found.file if isinstance(found, PythonTarget) else options.target, *options.input
    )
    if isinstance(found, PythonTarget):
        return Stages(options.target, _traced(found, options), has_source=True, arch=arch)
    nodes = list(found.walk()) if isinstance(found, Graph) else None
    if options.backward and (nodes is None or any(n.op.is_lowered for n in nodes)):
        raise CommandError(f"--backward needs a graph from before simplify, and {options.target} is from after it")
    if isinstance(found, Graph):
        graphs = {"trace": found, "backward": backward(found) if options.backward else found}
        return Stages(options.target, graphs, has_source=False, arch=arch)
    names = [entry.name for entry in found.manifest.entries]
    graph = plan_of_artifact(found).graphs[names.index(chosen_entry(names, options.entry))]
    return Stages(options.target, {"simplify": graph}, has_source=False, arch=arch)


def _formatted(stages: Stages, stage: str, format: str, diff: bool) -> str:
    if diff:
        if stage == stages.names[0]:
            raise CommandError(f"{stage} is the first stage; --diff takes --after {', '.join(stages.names[1:])}")
        before = stages.names[stages.names.index(stage) - 1]
        return difference(stages.text(before), stages.text(stage), before, stage)
    if format == "dot" and stage not in stages.graph_stages:
        raise CommandError(f"{stage} is no graph; --format dot takes --after {', '.join(stages.graph_stages)}")
    if format in ("json", "dot"):
        data = stage_data(stages, stage)
        return format_dot(data) if format == "dot" else json.dumps(data, indent=1) + "\n"
    return format_page(stages, stage) if format == "html" else stages.text(stage)


def _write(path: Path, text: str) -> None:
    replace_file(path, lambda draft: draft.write_text(text, encoding="utf-8"))


def run(options: Namespace) -> None:
    """Print a stage, or write it to a file."""
    suffix = Path(options.output or "").suffix.lower().removeprefix(".")
    format = options.format or (suffix if suffix in (*FORMATS, "svg", "png", "pdf") else "text")
    if format not in FORMATS:
        raise CommandError(f"there is no format {format!r}; the formats are {', '.join(FORMATS)}")
    if options.diff and format != "text":
        raise CommandError("--diff takes --format text")
    stages = _stages(options)
    stage = options.after or ("backward" if options.backward else stages.names[0])
    if stage not in stages.names:
        raise CommandError(f"{options.target} has no stage {stage!r}; its stages are {', '.join(stages.names)}")
    if stage == "ptx" and format == "text" and options.output and not options.diff:
        folder = Path(options.output)
        folder.mkdir(parents=True, exist_ok=True)
        for name, module in stages.modules.items():
            _write(folder / f"{name}.ptx", module)
        return
    text = _formatted(stages, stage, format, options.diff)
    if options.output:
        _write(Path(options.output), text)
        return
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if has_colour and format == "text" and stage in stages.graph_stages:
        text = coloured(text)
    sys.stdout.write(text)
