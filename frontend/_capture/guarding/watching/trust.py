"""Decides which code is watched, and which of the rest is pure. Whatever is not listed here is not trusted.

A test checks that each name of gradkiln's in these lists exists.
"""

from __future__ import annotations

import enum
import functools
import site
import sysconfig
from types import CodeType

from gradkiln._capture.guarding.watching.objects import module_of
from gradkiln._core.frames import Origin, origin
from gradkiln._core.tensors import TensorBase

# The parts of gradkiln that read and write the user's objects, and so are watched, by the starts of their names.
_LAYERS = (
    "gradkiln.nn._modules.", "gradkiln.nn.parallel.", "gradkiln.nn.utils.", "gradkiln.optim.", "gradkiln.utils.",
    "gradkiln.amp.", "gradkiln.autograd._function.", "gradkiln.onnx._model.Model", "gradkiln._core.settings.",
    "gradkiln._core.grad_mode.GradMode.__call__", "gradkiln._ops.history.RemovableHandle", "gradkiln._core.pytree.",
    "gradkiln._capture.entry.", "gradkiln._capture.function.", "gradkiln._capture.modules.",
    "gradkiln.aot._keywords.", "gradkiln._pytorch.exported.module.", "gradkiln._pytorch.exported.containers.Record",
)  # fmt: skip
# The tracer's own code, whose arguments do not count as read.
_BOOKKEEPING = (
    "gradkiln._capture.recording.trace.", "gradkiln._capture.recording.scalars.steps.SymbolicScalars.",
    "gradkiln._capture.recording.sizes.", "gradkiln._capture.recording.checkpoints.",
    "gradkiln._capture.recording.data_sizes.", "gradkiln._capture.recording.scalars.from_data.",
    "gradkiln._capture.recording.subtrace.", "gradkiln._core.pytorch.",
    "gradkiln._capture.guarding.watched.", "gradkiln._core.frames.Locator.",
    "gradkiln._core.frames.shorten_traceback", "gradkiln._core.frames.positional_names",
    "gradkiln._capture.guarding.watching.garbage.", "gradkiln._capture.guarding.watching.watcher._Collecting.",
)  # fmt: skip
# Objects whose attributes ops read.
_OPERANDS = ("gradkiln._ops.random.Generator", "gradkiln._ops.complex_numbers.Complex")
# Code that is no part of any call: imports, the making of new state, and signal handlers.
_ASIDE = (
    "importlib._bootstrap", "_frozen_importlib", "gradkiln._backend.cuda.", "gradkiln.runtime.signals._Noting",
    "gradkiln._capture.guarding.watching.watcher.aside",
)  # fmt: skip
# Python packages that are not worth watching, since their results depend on their arguments alone.
_PURE_PYTHON = frozenset({"numpy", "scipy", "ml_dtypes", "networkx", "re", "random", "copyreg"})
# The same for native code.
_PURE_NATIVE = _PURE_PYTHON | {
    "_abc", "_ast", "_bisect", "_blake2", "_codecs", "_collections", "_contextvars", "_csv", "_functools", "_hashlib",
    "_heapq", "_json", "_md5", "_operator", "_pickle", "_random", "_sha1", "_sha2", "_sha256", "_sha3", "_sha512",
    "_sre", "_stat", "_statistics", "_string", "_struct", "_types", "_typing", "_weakref", "array", "ast", "binascii",
    "builtins", "cmath", "collections", "datetime", "functools", "itertools", "math", "operator", "types", "typing",
    "unicodedata", "weakref", "zlib",
}  # fmt: skip
# The exceptions, by the starts of their qualified names.
_IMPURE = (
    "builtins.input", "builtins.type.__subclasses__", "datetime.datetime.now",
    "datetime.datetime.utcnow", "datetime.date.today", "datetime.datetime.today", "numpy.fromfile", "numpy.load",
    "numpy.genfromtxt", "numpy.fromregex", "numpy.memmap", "numpy.lib._npyio_impl.", "numpy._core.memmap.",
    "numpy._core._ufunc_config.get", "numpy._core.arrayprint.get_", "scipy.io.",
)  # fmt: skip
_PURE = (
    "_io.StringIO", "_io.BytesIO", "_io.text_encoding", "io.text_encoding",
    "_thread.lock", "_thread.RLock", "_thread.allocate_lock",
    "_thread._local", "_multiprocessing.SemLock", "posix.fspath", "posix._path_", "sys.intern", "sys.exc_info",
    "sys.exception", "sys._getframe", "sys.audit", "sys.getsizeof", "sys.gettrace", "time.struct_time",
)  # fmt: skip
# Libraries that are called for what they show. A call whose result is dropped is not watched, and none is doubted.
_OUTPUT = frozenset(
    {"logging", "warnings", "_py_warnings", "traceback", "pprint", "pdb", "bdb", "absl", "loguru", "rich", "structlog"}
)
# Libraries whose objects are plain containers of the user's. Any other library keeps its objects' state to itself.
_CONTAINER_LIBRARIES = frozenset(
    {"builtins", "collections", "types", "weakref", "_weakrefset", "argparse", "configparser", "os", "_thread"}
)
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))


class Author(enum.Enum):
    """Who wrote a piece of Python code, which decides how the watcher treats its frames."""

    # Watched: the user's own code, and the parts of gradkiln that work on the user's objects.
    USER = enum.auto()
    LAYER = enum.auto()
    # Watched, unless what calls them is not: a package that is installed, and the standard library.
    PACKAGE = enum.auto()
    LIBRARY = enum.auto()
    # Watched if the result is used.
    OUTPUT = enum.auto()
    # Not watched. Ops read containers and arrays, and `PURE` code may read anything that it is handed.
    OPS = enum.auto()
    PURE = enum.auto()
    IMPURE = enum.auto()
    BOOKKEEPING = enum.auto()
    ASIDE = enum.auto()


def author_of(code: CodeType, module: str) -> Author:
    """Classify code by the name of the module in which it runs."""
    name, package = f"{module}.{code.co_qualname}", module.partition(".")[0]
    if name.startswith(_ASIDE):
        return Author.ASIDE
    if origin(module) is Origin.GRADKILN:
        if name.startswith(_LAYERS):
            return Author.LAYER
        return Author.BOOKKEEPING if name.startswith(_BOOKKEEPING) else Author.OPS
    if package in _OUTPUT:
        return Author.OUTPUT
    if origin(module) is Origin.USER:
        is_installed = code.co_filename.startswith(_INSTALLED) and package != "gradkiln"
        return Author.PACKAGE if is_installed else Author.USER
    if package in _PURE_PYTHON:
        return Author.IMPURE if name.startswith(_IMPURE) else Author.PURE
    return Author.LIBRARY


@functools.lru_cache(maxsize=4096)
def is_pure(name: str) -> bool:
    """Whether the native function or type of this qualified name depends on nothing but what it is handed."""
    return name.startswith(_PURE) or (name.partition(".")[0] in _PURE_NATIVE and not name.startswith(_IMPURE))


@functools.cache
def belongs_to_library(module: str) -> bool:
    """Whether the state of a module, and of its classes' instances, is a library's own business."""
    package = module.partition(".")[0]
    return package in _OUTPUT or (origin(module) is Origin.LIBRARY and package not in _CONTAINER_LIBRARIES)


def is_operand(cls: type) -> bool:
    """Whether gradkiln's ops read the attributes of such an object."""
    return any(f"{module_of(base)}.{base.__qualname__}" in _OPERANDS for base in cls.__mro__)


def is_internal(cls: type) -> bool:
    """Whether this is a class of gradkiln's whose instances never change, or are checked by the trace itself."""
    module = module_of(cls)
    if origin(module) is not Origin.GRADKILN or issubclass(cls, TensorBase | tuple) or is_operand(cls):
        return False
    return not f"{module}.{cls.__qualname__}".startswith(_LAYERS) and module != "gradkiln.nn.parameter"
