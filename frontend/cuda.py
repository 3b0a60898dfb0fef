"""What programs ask before they choose a device. There is no CUDA device."""

from gradkiln import amp

__all__ = ["amp", "device_count", "is_available", "manual_seed", "manual_seed_all"]


def is_available() -> bool:
    """Return False."""
    return False


def device_count() -> int:
    """Return 0."""
    return 0


def manual_seed(seed: int) -> None:
    """Seed the generators of the devices, of which there are none."""


manual_seed_all = manual_seed
