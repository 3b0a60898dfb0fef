"""Wrappers that spread a module over devices or processes."""

from gradkiln.nn.parallel._distributed import DistributedDataParallel
from gradkiln.nn.parallel._single import DataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]
