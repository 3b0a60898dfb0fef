"""All that never changes in an imported model: its tree of submodules, and a program for each of its modes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gradkiln._ops.creation import tensor
from gradkiln._pytorch.exported.program import Program
from gradkiln._pytorch.exported.signature import Signature
from gradkiln._pytorch.exported.trees import unflatten
from gradkiln._pytorch.graph import Value

# The `training` flag of each module in the tree.
Mode = tuple[bool, ...]


class Place(NamedTuple):
    """A submodule. Modules are numbered from the root, which is 0. One that has an earlier path is `same_as` that."""

    parent: int
    name: str
    path: str
    is_numbered: bool
    same_as: int | None


@dataclass(frozen=True, eq=False)
class Model:
    """`programs` begins with the mode in which the model was imported. A text says why a mode has no program.

    `switches` are the modes after `eval()` and after `train()`, which a model may have overridden. `transient` has the
    paths of unsaved buffers, and `examples` the leaves of the arguments at export, with arrays for tensors, if known.
    """

    places: tuple[Place, ...]
    programs: Mapping[Mode, Program | str]
    switches: tuple[Mode, Mode]
    transient: frozenset[str]
    examples: tuple[Any, ...] | None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def first_mode(self) -> Mode:
        """The mode in which the model was imported."""
        return next(iter(self.programs))

    @property
    def signature(self) -> Signature:
        """The arguments in that mode. Other modes differ at most in what they assume of sizes."""
        return self.program_for(self.first_mode).signature

    def example_arguments(self) -> dict[str, Any] | None:
        """Return the arguments at export by name, if they are known."""
        if self.examples is None:
            return None
        pairs = zip(self.signature.inputs, self.examples, strict=True)
        leaves = [tensor(example) if isinstance(leaf.declared, Value) else example for leaf, example in pairs]
        return {name: unflatten(tree, leaves) for name, tree in self.signature.arguments.items()}

    def program_for(self, mode: Mode) -> Program:
        """Return the program for a mode, or raise if there is none."""
        found = self.programs.get(mode)
        if found is None:
            paths = ["the model itself", *(place.path for place in self.places)]
            differences = (
                [path for path, ours, theirs in zip(paths, mode, known, strict=True) if ours != theirs]
                for known in sorted(self.programs, key=lambda known: known[0] != mode[0])
            )
            raise NotImplementedError(
                "an imported model switches between training and evaluation as a whole, but "
                f"{min(differences, key=len)[0]} is in the other mode; "
                "set the modes in the PyTorch model, and import it again"
            )
        if isinstance(found, str):
            raise NotImplementedError(
                f"the imported model has no {'training' if mode[0] else 'evaluation'} mode: {found}"
            )
        return found
