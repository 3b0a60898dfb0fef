"""Mixed precision on the CPU. `_ops/autocast.py` has the rules."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gradkiln._core.modes import Autocast, modes
from gradkiln._core.pytree import tree_map
from gradkiln._ops.autocast import enter_region, is_eligible, leave_region
from gradkiln.ir.types import BF16, F16, DType
from gradkiln.runtime.storage import CPU

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

_F = TypeVar("_F", bound=Callable[..., Any])


def _is_cpu(device_type: str) -> bool:
    if not isinstance(device_type, str):
        raise ValueError(f'device_type must be a string such as "cpu", but is {device_type!r}')
    if device_type not in (CPU, "cuda"):
        raise RuntimeError(f"autocast knows no device_type {device_type!r}")
    return device_type == CPU


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this code runs within an enabled `autocast` for the device. As in PyTorch, the default is not the CPU."""
    return _is_cpu(device_type) and modes.autocast.enabled


def get_autocast_dtype(device_type: str) -> DType:
    """Return the dtype that products take within `autocast` for the device."""
    return modes.autocast.dtype if _is_cpu(device_type) else F16


class autocast:
    """Run products, convolutions and attention in `dtype`, and losses in float32. A context manager or decorator.

    It holds for this thread, and for tensors on the CPU. `dtype` is bfloat16 or float16, by default that of the region
    around, or else bfloat16. For another device it needs `enabled=False`. `cache_enabled` has no effect.
    """

    def __init__(
        self, device_type: str = "cuda", dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if enabled and not _is_cpu(device_type):
            raise NotImplementedError('autocast is not supported on CUDA; pass "cpu" or enabled=False')
        dtype = modes.autocast.dtype if dtype is None else dtype
        if dtype is not BF16 and dtype is not F16:
            if enabled:
                warnings.warn(f"autocast is disabled, since it takes bfloat16 or float16, not {dtype}", stacklevel=2)
            enabled, dtype = False, modes.autocast.dtype
        self._state = Autocast(bool(enabled), dtype) if device_type == CPU else None

    def __enter__(self) -> None:
        enter_region(self._state or modes.autocast)

    def __exit__(self, *exception: object) -> None:
        leave_region()

    def __call__(self, function: _F) -> _F:
        """Return `function`, running in this region."""

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast("_F", wrapper)


def custom_fwd(fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: DType | None = None) -> Any:
    """Decorate the `forward(ctx, ...)` of a `Function`, so that `custom_bwd` knows the region in which it ran.

    With `cast_inputs`, an enabled region converts the floating-point inputs to that, and is disabled within.
    """
    _is_cpu(device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        enabled = is_autocast_enabled(device_type)
        if enabled and cast_inputs is not None:
            args, kwargs = tree_map(lambda x: x.to(cast_inputs) if is_eligible(x) else x, (args, kwargs))
            enabled = False
        ctx._autocast = get_autocast_dtype(device_type), enabled
        with autocast(device_type, *ctx._autocast):
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorate the `backward` of a `Function`, so that it runs in the region of a `forward` that has `custom_fwd`."""
    _is_cpu(device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "_autocast"):
            raise AttributeError("custom_bwd needs a forward that is decorated with custom_fwd")
        with autocast(device_type, *ctx._autocast):
            return bwd(ctx, *grads)

    return backward


class GradScaler:
    """Passes losses and steps through unchanged, and needs `enabled=False`."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled:
            raise NotImplementedError("GradScaler is not supported; pass enabled=False")

    def scale(self, outputs: Any) -> Any:
        """Return `outputs`."""
        return outputs

    def unscale_(self, optimizer: Any) -> None:
        """Leave the gradients as they are."""

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `optimizer.step`."""
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: Any = None) -> None:
        """Leave the scale at 1."""

    def get_scale(self) -> float:
        """Return 1."""
        return 1.0

    def is_enabled(self) -> bool:
        """Return False."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """Return the state, of which there is none."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ignore the state of a scaler."""
