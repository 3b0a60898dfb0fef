"""Each test that asks for `device` runs in numba's simulator and, under `pytest -m gpu`, on a real device."""

import pytest

import gradkiln as gk
from gradkiln._backend import cuda
from gradkiln._ops import random
from gradkiln.runtime.cuda import driver, executable, memory


def _forget_device():
    executable._Shared.arena = None
    cuda._program.cache_clear(), random._defaults.pop("cuda:0", None)
    memory._idle.clear(), driver.driver.cache_clear()


@pytest.fixture(scope="module", params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu" and not gk.cuda.is_available():
        pytest.skip("there is no CUDA device")
    # numba reads the variable as it is imported, and must stay able to compile.
    pytest.importorskip("numba.cuda.simulator.kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_ENABLE_CUDASIM", str(int(request.param == "simulator")))
        _forget_device()
        assert gk.cuda.is_available()
    yield request.param
    _forget_device()
