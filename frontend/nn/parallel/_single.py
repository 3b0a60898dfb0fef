"""The wrapper for the devices of one process."""

from __future__ import annotations

from typing import Any

from gradkiln.nn._modules.module import Module


class DataParallel(Module):
    """Calls `module`. There is at most one GPU, so the devices are ignored."""

    def __init__(self, module: Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module on the whole batch."""
        return self.module(*inputs, **kwargs)
