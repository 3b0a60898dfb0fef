"""Compiles C files and links them into the text of one LLVM module."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import resources
from typing import Any

import llvmlite.binding as llvm

from gradkiln.codegen.cc.preprocessor import SYSTEM_HEADER, preprocess
from gradkiln.codegen.cc.unit import lower_unit
from gradkiln.runtime import signals


def _export_only(module: Any, exports: Mapping[str, str]) -> None:
    definitions = {function.name: function for function in module.functions if not function.is_declaration}
    for name, function in definitions.items():
        # No C identifier has a dot, so this frees every name for the exports.
        function.name = f"c.{name}"
        function.linkage = "external" if name in exports else "internal"
    for name, symbol in exports.items():
        definitions[name].name = symbol


def _inline_and_prune(module: Any) -> None:
    # The passes ask the machine nothing, so the host's serves for any architecture.
    llvm.initialize_native_target()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, builder)


def _link(units: list[str], exports: Mapping[str, str]) -> str:
    module, *others = map(llvm.parse_assembly, units)
    for other in others:
        module.link_in(other)
    module.verify()
    _export_only(module, exports)
    _inline_and_prune(module)
    return str(module)


def compile_c(
    sources: Mapping[str, str],
    architecture: str,
    exports: Mapping[str, str],
    macros: Mapping[str, str] | None = None,
    data: Mapping[str, Any] | None = None,
) -> str:
    """Compile the `.c` files among `sources`, which has the text of each file by its name, and return LLVM text.

    `exports` has a symbol for each function that stays visible. `macros` are defined as by `-D`. `data` has a value for
    each `extern const` variable, in the form that `Module.scalars_of` takes.
    """
    files = {**sources, SYSTEM_HEADER: resources.files(__package__).joinpath(SYSTEM_HEADER).read_text(encoding="utf-8")}
    defined = {f"__{architecture}__": "1", **(macros or {})}
    units = [lower_unit(preprocess(name, files, defined), data or {}) for name in sources if name.endswith(".c")]
    # An interrupt within llvmlite is swallowed by a finaliser, or leaves its lock held.
    with signals.deferred():
        return _link(units, exports)
