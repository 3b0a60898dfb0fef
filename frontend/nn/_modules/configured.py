"""The base of layers whose plain attributes are their settings."""

from __future__ import annotations

from gradkiln.nn._modules.module import Module


class Configured(Module):
    """A layer that shows its settings in `repr`."""

    def extra_repr(self) -> str:
        """Return the public attributes that are plain values."""
        return ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if name != "training" and not name.startswith("_") and isinstance(value, int | float | str | tuple | None)
        )
