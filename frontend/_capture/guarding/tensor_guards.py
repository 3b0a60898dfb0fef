"""The guards on tensors and their addresses. Unless it says otherwise, a guard's source leads to a `TensorImpl`."""

from __future__ import annotations

from typing import Any

from gradkiln._capture.guarding.guards import Guard
from gradkiln._capture.guarding.miss import Roots
from gradkiln._capture.guarding.sources import Address, Signature, Source, Tuple, record
from gradkiln._core.impl import CUT_OFF, DERIVED, LEAF, PLAIN
from gradkiln.ir.types import TensorType
from gradkiln.runtime.storage import Storage

_ROLES = {
    PLAIN: "without history",
    LEAF: "a leaf that requires grad",
    DERIVED: "a result with history",
    CUT_OFF: "a view taken under no_grad",
}


@record
class HasSignature(Guard):
    """The tensor has this `TensorImpl.bind` signature: dtype, shape, strides, is it a view, is it writable, device,
    and how a quantised weight has activations rounded.

    Checking reads the source and the `address`, for later guards and the replay.
    """

    signature: tuple[Any, ...]
    address: Address
    # For the reason: the strides with those of unit axes, and whether the trace uses a device.
    strides: tuple[int, ...]
    names_device: bool

    def reason(self) -> str:
        type = TensorType(*self.signature[:2])
        reason = f"{self.path} is no longer {type} with strides {self.strides}, or a view has replaced a base"
        return f"{reason}, or it has moved to another device" if self.names_device else reason

    def now(self, roots: Roots) -> str:
        impl = self.source.read(roots)
        was_view, was_writable, device, rounding = self.signature[3:]
        traits = [f"{impl.type} with strides {impl.layout.strides}"]
        if impl.is_view != was_view:
            traits.append("a view" if impl.is_view else "a base")
        if impl.storage.writable != was_writable:
            traits.append("writable" if impl.storage.writable else "read-only")
        if impl.storage.device != device:
            traits.append(f"on {impl.storage.device}")
        if impl.bind()[0][-1] != rounding:
            traits.append("quantised in another way")
        return f"it is now {', '.join(traits)}"


@record
class HasVaryingSignature(HasSignature):
    """The same, but for the shape and the strides, of which only the rank is checked. Checking also reads `found`.

    A view and a base may stand for each other, unless they have history.
    """

    found: Signature
    has_history: bool

    def reason(self) -> str:
        dtype, shape = self.signature[:2]
        return f"{self.path} is no longer the same kind of {len(shape)}-d {dtype.name} tensor"


@record
class HasRole(Guard):
    """The tensor's view base has this role in autograd."""

    role: str

    def reason(self) -> str:
        return f"{self.path}.requires_grad or is_leaf has changed"

    def now(self, roots: Roots) -> str:
        return f"it was {_ROLES[self.role]} and is now {_ROLES[self.source.read(roots).view_base.role]}"


@record
class HasNoHooks(Guard):
    """The `Tensor` has no gradient hook. For a leaf, whose hooks are quicker to find, `leaf` leads to its impl."""

    leaf: Source | None

    def reason(self) -> str:
        return f"{self.path} has a new hook"


@record
class IsUnrelated(Guard):
    """The history of the `Tensor` leads to none of the `others`."""

    others: Tuple

    def reason(self) -> str:
        return f"the history of {self.path} has changed"


@record
class IsOnlyView(Guard):
    """None of the `others` has the tensor's view base."""

    others: tuple[Source, ...]

    def reason(self) -> str:
        return f"another view of {self.path} is now used too"


@record
class IsFrozen(Guard):
    """The tensor lies at `start` in this very storage, which has not been written since it had this `version`."""

    address: Address
    storage: Storage
    start: int
    version: int

    def reason(self) -> str:
        return f"the frozen {self.path} was written or replaced"

    def now(self, roots: Roots) -> str:
        is_in_place = self.source.read(roots).storage is self.storage and self.address.read(roots) == self.start
        return "it was written" if is_in_place else "it now lies in other memory"


# Addresses.


@record
class IsSameAddress(Guard):
    """Two tensors that overlap agree on where the memory that they share starts."""

    other: Source

    def reason(self) -> str:
        return f"{self.path} overlaps others in another way"

    def now(self, roots: Roots) -> str:
        return f"it has moved by {self.source.read(roots) - self.other.read(roots):,} bytes against them"


@record
class AreApart(Guard):
    """The spans that the program writes, which start at the source, overlap neither each other nor those `read`."""

    read: Tuple
    written_sizes: Source
    read_sizes: Source

    def reason(self) -> str:
        return "a tensor that is written now shares memory with another"
