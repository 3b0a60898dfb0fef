"""Runs PyTorch's code on fake tensors of its own, and notes which ops that calls and what it assumes of sizes.

The fake tensors and the shape environment of the graph that is being read are never touched.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gradkiln._pytorch.formulas import FUNCTIONS, symbols_in, value_of
from gradkiln._pytorch.graph import Formula, Number, Symbol, Value, leaves, values_in
from gradkiln._pytorch.reading.plain import TORCH_DTYPE, Converter, Lacking, array_of
from gradkiln._pytorch.reading.schemas import schema_of
from gradkiln.ir.types import Array

# The forms that keep PyTorch's numbers symbolic. Any other function fixes them, which is right too.
_FUNCTIONS = FUNCTIONS | {
    "Max": lambda *numbers: [*itertools.accumulate(numbers, torch.sym_max)][-1],
    "Min": lambda *numbers: [*itertools.accumulate(numbers, torch.sym_min)][-1],
    "ToFloat": torch.sym_float,
    "Not": torch.sym_not,
    "Where": torch.sym_ite,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
}
_NAMES = itertools.count()


class Call(NamedTuple):
    """A call of an overload. Its tensors and symbolic numbers are plain, and its other arguments still PyTorch's."""

    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    returned: Any
    grad_enabled: bool | None = None

    @property
    def results(self) -> tuple[Any, ...]:
        """What it returns, flat."""
        return tuple(leaves([self.returned])) if self.returned is not None or self.op._schema.returns else ()


class Recording(NamedTuple):
    """What some code did. That is right only where the `conditions` hold, which are sympy's."""

    calls: Sequence[Call]
    returned: Any
    constants: Sequence[tuple[Value, Array]] = ()
    conditions: Sequence[Any] = ()


class _Converter(Converter):
    """Names the sandbox's symbols as the graph does."""

    def __init__(self, outer: Converter) -> None:
        super().__init__()
        self.outer = outer
        self.originals: dict[Any, Any] = {}

    def renamed(self, expression: Any) -> Any:
        for symbol in expression.free_symbols - self.originals.keys():
            self.originals[symbol] = sympy.Symbol(f"data{next(_NAMES)}", **symbol.assumptions0)
        return expression.xreplace(self.originals)

    def symbolic(self, number: Any) -> Number:
        return self.outer.number(self.renamed(number.node.expr), None)


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Notes the ops that are called while it is active."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox
        self.constants: list[tuple[Value, Array]] = []
        self.calls: list[Call] = []
        # By their `id`, with the tensors themselves to keep that theirs.
        self._values: dict[int, tuple[Value, Any]] = {}

    def fake(self, argument: Any, *, requires_grad: bool = False) -> Any:
        """Return what PyTorch takes for a plain argument. Each tensor is a new one."""
        if isinstance(argument, list):
            return [self.fake(item, requires_grad=requires_grad) for item in argument]
        if not isinstance(argument, Value):
            return self.sandbox.number(argument) if isinstance(argument, Symbol | Formula) else argument
        with self.sandbox.inferring():
            tensor = self.sandbox.tensor(argument)
        self.name(tensor, argument)
        return tensor.requires_grad_() if requires_grad and argument.dtype.is_floating_point else tensor

    def name(self, fake: Any, plain: Any) -> None:
        """Say which values some tensors are."""
        if isinstance(fake, list | tuple):
            for item, value in zip(fake, plain, strict=True):
                self.name(item, value)
        elif isinstance(fake, torch.Tensor):
            self._values[id(fake)] = plain, fake

    def plain(self, argument: Any) -> Any:
        """Return the plain form of an argument."""
        if isinstance(argument, list | tuple):
            return [self.plain(item) for item in argument]
        if not isinstance(argument, torch.Tensor):
            return self.sandbox.converter.plain(argument)
        if id(argument) not in self._values:
            self.name(argument, self._unseen(argument))
        return self._values[id(argument)][0]

    def _unseen(self, tensor: Any) -> Value:
        """Return the value of a constant, or of the new object that autograd makes for a saved tensor."""
        found: Value = self.sandbox.converter.plain(tensor)
        for value, other in self._values.values() if isinstance(tensor, FakeTensor) else ():
            is_alike = vars(value) == vars(found)
            if is_alike and other.untyped_storage()._cdata == tensor.untyped_storage()._cdata:
                return value
        self.constants.append((found, array_of(tensor)))
        return found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        # An op may change the shape of its argument, so the arguments come first.
        plain_args, plain_kwargs = self.plain(args), {name: self.plain(arg) for name, arg in kwargs.items()}
        with self.sandbox.inferring():
            fake = op(*args, **kwargs)
        returned = self.sandbox.converter.plain(fake)
        self.name(fake, returned)
        # Any other op only asks about sizes or types.
        if values_in([returned]) or not op._schema.returns or schema_of(op).reads_data:
            self.calls.append(Call(op, plain_args, plain_kwargs, returned, None if torch.is_grad_enabled() else False))
        return fake


class Sandbox:
    """A shape environment whose symbols mirror the graph's, with a fake mode."""

    def __init__(self, converter: Converter, *, guards_inference: bool) -> None:
        self._outer = converter
        self._guards_inference = guards_inference
        self._reset()

    def _reset(self) -> None:
        self.converter = _Converter(self._outer)
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(
            shape_env=self._environment, allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        self._symbols: dict[Symbol, Any] = {}

    def _mirror(self, ours: Symbol) -> Any:
        original, source, hint = self._outer.declarations[ours]
        bounds, environment = source.var_to_range.get(original) if source else None, self._environment
        if hint is None:
            number = (
                environment.create_unbacked_symint() if original.is_integer else environment.create_unbacked_symfloat()
            )
            environment.pending_fresh_unbacked_symbols.clear()
        else:
            is_size = original.is_integer and bounds is not None and bounds.lower >= 2
            create = environment.create_symbol if is_size else environment.create_unspecified_symbol
            symbol = create(hint, ConstantSource(ours.name), DimDynamic.DYNAMIC)
            wrap = environment.create_symintnode if original.is_integer else environment.create_symfloatnode
            number = wrap(symbol, hint=hint)
        if bounds is not None and original.is_integer and bounds.lower != bounds.upper:
            environment.constrain_symbol_range(number.node.expr, bounds.lower, bounds.upper)
        self.converter.originals[number.node.expr] = original
        return number

    def number(self, number: Number) -> Any:
        """Return a number in the sandbox's symbols."""
        for symbol in sorted(symbols_in(number) - self._symbols.keys(), key=str):
            self._symbols[symbol] = self._mirror(symbol)
        return value_of(number, self._symbols, _FUNCTIONS)

    def tensor(self, value: Value) -> Any:
        """Return a new fake tensor."""
        shape, strides = [self.number(size) for size in value.shape], [self.number(step) for step in value.strides]
        if value.offset == 0:
            return torch.empty_strided(shape, strides, dtype=TORCH_DTYPE[value.dtype], device="cpu")
        offset = self.number(value.offset)
        end = offset + 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
        return (
            torch.empty(end, dtype=TORCH_DTYPE[value.dtype], device="cpu").as_strided(shape, strides, offset).detach()
        )

    def inferring(self) -> Any:
        """Return the context in which PyTorch only infers an op's result.

        What it assumes for that, mostly to find strides, would refuse sizes that the op serves. An evaluation checks
        the result's shape instead. But that check can only raise, whereas a guard of Dynamo's compiles again.
        """
        return contextlib.nullcontext() if self._guards_inference else self._environment.suppress_guards()

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Nothing that the caller has switched on has a say in here."""
        with (
            _disable_current_modes(),
            torch._C._DisableAutocast(),
            torch.inference_mode(False),
            torch.enable_grad(),
            self._mode,
            enable_python_dispatcher(),
            self._environment.ignore_fresh_unbacked_symbols(),
        ):
            yield

    def record(self, code: Callable[[Recorder], Any]) -> Recording:
        """Run some code, which enters the recorder for the part that is to be noted."""
        recorder, environment = Recorder(self), self._environment
        try:
            with self._entered():
                returned = recorder.plain(code(recorder))
            assumed = itertools.chain(environment.guards, *environment.deferred_runtime_asserts.values())
            conditions = [self.converter.renamed(assumption.expr) for assumption in assumed]
            return Recording(recorder.calls, returned, recorder.constants, conditions)
        except Lacking:
            raise
        except Exception as error:
            # PyTorch's decompositions and fake kernels refuse what they cannot do in every way there is.
            raise Lacking from error
        finally:
            # What one expansion has assumed must not be taken for granted by the next.
            if environment.guards or environment.deferred_runtime_asserts:
                self._reset()
