"""Compiles an artifact's IR while it is loaded, in the place of code that cannot be trusted."""

from __future__ import annotations

from gradkiln.aot._plan import plan_of_artifact
from gradkiln.codegen.cpu.backend import emit_steps
from gradkiln.codegen.cpu.pool import pool_object
from gradkiln.codegen.cpu.target import emit_object, named_target
from gradkiln.codegen.loops.steps import with_steps
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.artifact.contents import Contents


def recompiled(contents: Contents, name: str) -> Contents:
    """Return contents that share the state and the constants, and have new code for one target alone."""
    graphs = [run_passes(graph, first="fuse") for graph in plan_of_artifact(contents).graphs]
    target = named_target(name)
    source, steps = emit_steps(graphs, target)
    code = emit_object(source, target), pool_object(target)
    return contents._replace(manifest=with_steps(contents.manifest, {name: steps}), code={name: code})
