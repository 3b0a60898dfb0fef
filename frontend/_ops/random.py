"""Random tensors. Each element is a hash of the seed, the number of the draw and its own position.

The generator's state is a tensor, so a compiled function draws exactly what the eager one would.
"""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._core.modes import switched
from gradkiln._core.pytorch import kind_of
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, read, shape_of, wrap, write
from gradkiln._ops.arguments import as_dtype, as_shape, check_fits, operand_as, with_numpy_keywords
from gradkiln._ops.creation import as_tensor, empty, empty_like, finish, tensor
from gradkiln._ops.devices import resolve_device
from gradkiln._ops.indexing import require
from gradkiln.ir.types import BF16, F16, F32, F64, I64, DType, Shape, TensorType, convert_scalar, extreme
from gradkiln.runtime.storage import CPU

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = [
    "Generator", "bernoulli", "get_rng_state", "initial_seed", "manual_seed", "multinomial", "normal", "rand",
    "rand_like", "randint", "randn", "randn_like", "randperm", "set_rng_state",
]  # fmt: skip

_DEFAULT_SEED = 67280421310721
_MANTISSA_BITS = {BF16: 8, F16: 11, F32: 24, F64: 53}


class Generator:
    """A stream of random numbers."""

    def __init__(self, device: Any = "cpu") -> None:
        self._state = tensor([_DEFAULT_SEED, 0], device=device)

    @property
    def device(self) -> Any:
        """Where the numbers are drawn."""
        return self._state.device

    def manual_seed(self, seed: int) -> Generator:
        """Restart the stream from `seed`."""
        return self.set_state(tensor([convert_scalar(operator.index(seed), I64), 0], device="cpu"))

    def initial_seed(self) -> int:
        """Return the seed that the stream started from."""
        return int(self._state[0]) % 2**64

    def get_state(self) -> Tensor:
        """Return a copy of the state: the seed, and the number of draws since."""
        return self._state.to("cpu", copy=True)

    def set_state(self, new_state: Tensor) -> Generator:
        """Continue from a state that `get_state` returned."""
        if read(new_state).type != TensorType(I64, (2,)):
            raise TypeError("expected a state from Generator.get_state()")
        write(self._state, read(new_state))
        return self


# By the names of their devices.
_defaults: dict[str, Generator] = {}


def default_generator(device: str = CPU) -> Generator:
    """Return a device's generator. The CPU's starts from the system's entropy, and any other takes its seed."""
    if device not in _defaults:
        with switched(trace=None):
            seed = int.from_bytes(os.urandom(8)) if device == CPU else initial_seed()
            _defaults.setdefault(device, Generator(device).manual_seed(seed))
    return _defaults[device]


def default_generators() -> list[Generator]:
    """Return the default generators that exist."""
    return list(_defaults.values())


def generator_for(generator: Generator | None, device: Any) -> Generator:
    """Return the generator that was given, or else the default one of a device."""
    return generator or default_generator(resolve_device(device))


def manual_seed(seed: int) -> Generator:
    """Seed the default generator of each device, and return the CPU's."""
    default_generator()
    for generator in default_generators():
        generator.manual_seed(seed)
    return default_generator()


def initial_seed() -> int:
    """Return the seed of the default generator."""
    return default_generator().initial_seed()


def get_rng_state() -> Tensor:
    """Return a copy of the default generator's state."""
    return default_generator().get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Have the default generator continue from a state that `get_rng_state` returned."""
    default_generator().set_state(new_state)


def _bits(shape: Shape, generator: Generator) -> Operand:
    if not isinstance(generator, Generator):
        raise TypeError(f"expected a Generator, but got {kind_of(generator)}")
    state = generator._state
    seed, draws = read(state[0]), read(state[1])
    key = seed.zip("mix", 1).zip("mix", draws)
    write(state[1], draws + 1)
    return key.zip("mix", key.create("iota", TensorType(I64, (math.prod(shape),))).reshape(shape))


def _check_is_float(dtype: DType) -> None:
    if not dtype.is_floating_point:
        raise NotImplementedError(f"random floats are not implemented for {dtype.name}")


def uniform(type: TensorType, generator: Generator) -> Operand:
    """Return floats from 0 up to, but not including, 1."""
    _check_is_float(as_dtype(type.dtype))
    steps = 1 << _MANTISSA_BITS[type.dtype]
    return (_bits(type.shape, generator) & (steps - 1)).cast(type.dtype) * (1 / steps)


def _normal(type: TensorType, generator: Generator) -> Operand:
    # Box and Muller's transform, in float64 so that float32 results do not depend on whose logarithm is used.
    wide = TensorType(F64 if as_dtype(type.dtype).is_floating_point else type.dtype, type.shape)
    radius = ((1 - uniform(wide, generator)).apply("log") * -2).apply("sqrt")
    return (radius * (uniform(wide, generator) * (2 * math.pi)).apply("cos")).cast(type.dtype)


@with_numpy_keywords
def rand(
    *size: int | Sequence[int],
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return numbers drawn uniformly from 0 up to, but not including, 1."""
    draws = uniform(TensorType(dtype or F32, as_shape(size)), generator_for(generator, device))
    return finish(draws, device, requires_grad)


@with_numpy_keywords
def randn(
    *size: int | Sequence[int],
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return numbers drawn from the standard normal distribution."""
    draws = _normal(TensorType(dtype or F32, as_shape(size)), generator_for(generator, device))
    return finish(draws, device, requires_grad)


def rand_like(
    input: Tensor, *, generator: Generator | None = None, requires_grad: bool = False, **options: Any
) -> Tensor:
    """Return `rand` in a tensor like `input`, with the options of `full_like`."""
    return uniform_(empty_like(input, **options), generator=generator).requires_grad_(requires_grad)


def randn_like(
    input: Tensor, *, generator: Generator | None = None, requires_grad: bool = False, **options: Any
) -> Tensor:
    """Return `randn` in a tensor like `input`, with the options of `full_like`."""
    return normal_(empty_like(input, **options), generator=generator).requires_grad_(requires_grad)


def normal(
    mean: Any, std: Any = 1.0, size: Sequence[int] | None = None, *, generator: Generator | None = None, **options: Any
) -> Tensor:
    """Draw from normal distributions whose parameters are tensors, or numbers with a `size`."""
    if size is not None:
        return normal_(empty(size, **options), mean, std, generator=generator)
    require(as_tensor(std) >= 0, "normal expects std >= 0")
    return randn_like(mean + std, generator=generator).mul(std).add(mean).detach()


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    """Return 1 with the probability that each element gives, and otherwise 0."""
    return bernoulli_(empty_like(input), input, generator=generator)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return integers from `low` up to, but not including, `high`. `randint(high, size)` starts from 0."""
    if size is None:
        high, size = None, high
    bounds = (0, low) if high is None else (low, high)
    low, high = (bound if isinstance(bound, int) else operator.index(bound) for bound in bounds)
    if not 0 < high - low < 2**63:
        raise RuntimeError(f"randint expects low < high, less than 2**63 apart, but got {low} and {high}")
    dtype = as_dtype(dtype or I64)
    if not dtype.is_floating_point and (low < extreme(dtype, highest=False) or high - 1 > extreme(dtype, highest=True)):
        raise RuntimeError(f"{dtype.name} cannot hold the integers from {low} to {high - 1}")
    for bound in (low, high - 1):
        check_fits(bound, dtype)
    offsets = (_bits(as_shape([size]), generator_for(generator, device)) & (2**63 - 1)).zip("rem", high - low)
    return finish((offsets + low).cast(dtype), device, requires_grad)


def randperm(n: int, *, generator: Generator | None = None, dtype: DType | None = None, device: Any = None) -> Tensor:
    """Return the integers below `n` in random order."""
    order = _bits(as_shape([n]), generator_for(generator, device)).apply("argsort", axis=0, descending=False)
    return finish(order.cast(as_dtype(dtype or I64)), device, False)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Draw indices from each row of weights."""
    if input.ndim not in (1, 2) or not input.dtype.is_floating_point:
        raise RuntimeError(
            f"multinomial expects a float vector or matrix, but got {input.dtype.name}{list(input.shape)}"
        )
    weights = read(input.detach()).cast(F64)
    count, num_samples = weights.shape[-1], as_dim(num_samples)
    axis = input.ndim - 1
    if num_samples <= 0 or not count or (not replacement and num_samples > count):
        raise RuntimeError(f"cannot draw {num_samples} samples from {count} categories")
    valid = (weights >= 0) & (weights < math.inf) & (weights.sum([axis]) > 0)
    message = "multinomial needs finite weights that are not negative and not all zero; see category {}"
    weights.emit("check", (valid, weights.indices(axis)), {"error": "RuntimeError", "message": message})
    if not replacement:
        # The exponential race: take the top k of weight / Exp(1), as in Gumbel top-k sampling.
        keys = weights / -uniform(weights.type, generator_for(generator, input.device)).apply("log")
        return wrap(keys).topk(num_samples).indices if num_samples > 1 else wrap(keys).argmax(-1, keepdim=True)
    rows = weights.shape[:-1]
    totals = weights.apply("cumsum", axis=axis)
    draws = uniform(TensorType(F64, (*rows, num_samples)), generator_for(generator, input.device))
    draws = draws * totals.narrow(axis, count - 1, 1)
    passed = totals.reshape((*rows, 1, count)) <= draws.reshape((*rows, num_samples, 1))
    return wrap(passed.cast(I64).sum([-1]).reshape(draws.shape))


def uniform_(input: Tensor, low: float = 0.0, /, to: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn uniformly from `low` up to `to`."""
    if low > to:
        raise RuntimeError(f"uniform_ expects a range that does not descend, but got {low} and {to}")
    _check_is_float(input.dtype)
    for bound in (low, to):
        check_fits(bound, input.dtype)
    check_fits(to - low, F64 if input.dtype is F64 else F32)
    draws = uniform(TensorType(input.dtype, shape_of(input)), generator_for(generator, input.device))
    write(input, draws * (to - low) + low, from_old=False)
    return input


def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn from a normal distribution."""
    if std < 0:
        raise RuntimeError(f"normal_ expects std >= 0, but got {std}")
    draws = _normal(TensorType(input.dtype, shape_of(input)), generator_for(generator, input.device))
    write(input, draws * std + mean, from_old=False)
    return input


def bernoulli_(input: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with 1 with probability `p`, and otherwise with 0."""
    require((as_tensor(p) >= 0) & (as_tensor(p) <= 1), "bernoulli expects probabilities from 0 to 1")
    chance = operand_as(p, TensorType(F64, shape_of(input)))
    draws = uniform(chance.type, generator_for(generator, input.device))
    write(input, (draws < chance).cast(input.dtype), from_old=False)
    return input


def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn from the exponential distribution of rate `lambd`."""
    if not lambd > 0 or not input.dtype.is_floating_point:
        raise RuntimeError(f"exponential_ needs floats and a positive rate, but got {input.dtype.name} and {lambd}")
    draws = uniform(TensorType(F64, shape_of(input)), generator_for(generator, input.device))
    waits = (-draws).apply("log1p") / -lambd
    write(input, waits.cast(input.dtype), from_old=False)
    return input


def random_(input: Tensor, low: int, /, to: int | None = None, *, generator: Generator | None = None) -> Tensor:
    """Fill with integers from `low` up to, but not including, `to`. One number alone is the end."""
    return input.copy_(randint(low, to, input.shape, generator=generator, dtype=input.dtype, device=input.device))
