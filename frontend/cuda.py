"""The CUDA device. gradkiln uses the first one, on its default stream."""

from typing import Any

from gradkiln import amp
from gradkiln._ops.devices import resolve_device as _resolve_device
from gradkiln._ops.random import default_generator as _default_generator
from gradkiln.runtime.cuda.driver import OutOfMemoryError
from gradkiln.runtime.cuda.driver import driver as _driver
from gradkiln.runtime.cuda.memory import release_idle as _release_idle
from gradkiln.runtime.storage import CUDA as _CUDA

__all__ = [
    "OutOfMemoryError", "amp", "current_device", "device_count", "empty_cache", "get_device_capability",
    "get_device_name", "is_available", "manual_seed", "manual_seed_all", "mem_get_info", "synchronize",
]  # fmt: skip


def is_available() -> bool:
    """Whether there is a driver and a device. `tensor.cuda()` says why not."""
    try:
        _driver()
    except RuntimeError:
        return False
    return True


def device_count() -> int:
    """Return how many devices gradkiln can use: 0 or 1."""
    return int(is_available())


def _checked(device: Any) -> Any:
    if _resolve_device(_CUDA if device is None else device) != _CUDA:
        raise ValueError(f"expected a CUDA device, but got {device}")
    return _driver()


def current_device() -> int:
    """Return 0."""
    _driver()
    return 0


def get_device_name(device: Any = None) -> str:
    """Return the name of the device."""
    return str(_checked(device).name())


def get_device_capability(device: Any = None) -> tuple[int, ...]:
    """Return the major and the minor number of the device's architecture."""
    return tuple(_checked(device).capability)


def mem_get_info(device: Any = None) -> tuple[int, ...]:
    """Return the free and the total bytes of the device."""
    return tuple(_checked(device).memory())


def synchronize(device: Any = None) -> None:
    """Wait until the device has finished all its work."""
    _checked(device).synchronize()


def empty_cache() -> None:
    """Give the memory that no tensor uses back to the driver."""
    if is_available():
        _release_idle()


def manual_seed(seed: int) -> None:
    """Seed the device's generator, if there is a device."""
    if is_available():
        _default_generator(_CUDA).manual_seed(seed)


manual_seed_all = manual_seed
