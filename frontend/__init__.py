"""gradkiln: write PyTorch-style code, and compile a whole training or inference step into one native call."""

import math as _math
import sys as _sys
import typing as _typing

from gradkiln import amp as amp
from gradkiln import autograd as autograd
from gradkiln import backends as backends
from gradkiln import cuda as cuda
from gradkiln import debug as debug
from gradkiln import distributed as distributed
from gradkiln import nn as nn
from gradkiln import onnx as onnx
from gradkiln import optim as optim
from gradkiln import utils as utils
from gradkiln._capture.control.entry import cond as cond
from gradkiln._capture.control.entry import scan as scan
from gradkiln._capture.control.entry import while_loop as while_loop
from gradkiln._capture.entry import compile as compile
from gradkiln._capture.marking import mark_dynamic as mark_dynamic
from gradkiln._capture.notices import RetraceWarning as RetraceWarning
from gradkiln._capture.notices import UncheckedWarning as UncheckedWarning
from gradkiln._core.grad_mode import *
from gradkiln._core.modes import CompileError as CompileError
from gradkiln._ops.arguments import *
from gradkiln._ops.complex_numbers import *
from gradkiln._ops.creation import *
from gradkiln._ops.derived import *
from gradkiln._ops.devices import *
from gradkiln._ops.dtypes import *
from gradkiln._ops.einsum import *
from gradkiln._ops.indexing import *
from gradkiln._ops.pointwise import *
from gradkiln._ops.products import *
from gradkiln._ops.random import *
from gradkiln._ops.rearranging import *
from gradkiln._ops.reductions import *
from gradkiln._ops.selections import *
from gradkiln._ops.shapes import *
from gradkiln._ops.subscripts import *
from gradkiln._ops.views import *
from gradkiln._pytorch.exported.entry import from_torch as from_torch
from gradkiln._quantization.entry import quantize as quantize
from gradkiln._serialization import load as load
from gradkiln._serialization import save as save
from gradkiln._tensor import TYPED as _TYPED
from gradkiln._tensor import Tensor as Tensor
from gradkiln.amp import autocast as autocast
from gradkiln.amp import get_autocast_dtype as get_autocast_dtype
from gradkiln.amp import is_autocast_enabled as is_autocast_enabled
from gradkiln.backends import get_float32_matmul_precision as get_float32_matmul_precision
from gradkiln.backends import set_float32_matmul_precision as set_float32_matmul_precision
from gradkiln.ir import types as _types
from gradkiln.runtime.pool import get_num_threads as get_num_threads
from gradkiln.runtime.pool import set_num_threads as set_num_threads
from gradkiln.runtime.version import VERSION as _VERSION

__version__ = _VERSION

dtype = _types.DType
bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64 = _types.DTYPES.values()
short, int, long, half, float, double = int16, int32, int64, float16, float32, float64
BoolTensor = _TYPED["BoolTensor"]
ByteTensor = _TYPED["ByteTensor"]
CharTensor = _TYPED["CharTensor"]
ShortTensor = _TYPED["ShortTensor"]
IntTensor = _TYPED["IntTensor"]
LongTensor = _TYPED["LongTensor"]
HalfTensor = _TYPED["HalfTensor"]
BFloat16Tensor = _TYPED["BFloat16Tensor"]
FloatTensor = _TYPED["FloatTensor"]
DoubleTensor = _TYPED["DoubleTensor"]
e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
clip, concat, concatenate = clamp, cat, cat

abs_, acos_, asin_, atan_ = Tensor.abs_, Tensor.acos_, Tensor.asin_, Tensor.atan_
ceil_, clamp_, clamp_max_, clamp_min_ = Tensor.ceil_, Tensor.clamp_, Tensor.clamp_max_, Tensor.clamp_min_
clip_, cos_, cosh_, detach_ = Tensor.clip_, Tensor.cos_, Tensor.cosh_, Tensor.detach_
erf_, exp_, exp2_, expm1_ = Tensor.erf_, Tensor.exp_, Tensor.exp2_, Tensor.expm1_
floor_, frac_, index_put_, log_ = Tensor.floor_, Tensor.frac_, Tensor.index_put_, Tensor.log_
log10_, log1p_, log2_, nan_to_num_ = Tensor.log10_, Tensor.log1p_, Tensor.log2_, Tensor.nan_to_num_
neg_, reciprocal_, relu_, round_ = Tensor.neg_, Tensor.reciprocal_, Tensor.relu_, Tensor.round_
rsqrt_, sigmoid_, sin_, sinh_ = Tensor.rsqrt_, Tensor.sigmoid_, Tensor.sin_, Tensor.sinh_
sqrt_, square_, tan_, tanh_ = Tensor.sqrt_, Tensor.square_, Tensor.tan_, Tensor.tanh_
trunc_, zero_ = Tensor.trunc_, Tensor.zero_

if _typing.TYPE_CHECKING:
    from gradkiln import aot as aot
else:

    def __getattr__(name):
        # Loading artifacts needs llvmlite, which `import gradkiln` does not wait for.
        if name == "aot":
            # `from gradkiln import aot` would call this function again.
            import gradkiln.aot  # noqa: F401

            return _sys.modules["gradkiln.aot"]
        raise AttributeError(f"module 'gradkiln' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), "aot"})
