"""PyTorch's own samples of each op that gradkiln has. `tests/support/opinfo.py` runs all of them."""

import pytest

pytest.importorskip("torch")
import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")
# Their results depend on data in a way that a trace cannot follow.
EAGER_ONLY = {"item", "equal", "allclose", "masked_select", "nonzero"}
# Options that gradkiln lacks, and refuses.
LACKING = {"tensor_overload", "bicubic", "area", "nuc"}


@pytest.mark.parametrize("info", opinfo.infos(), ids=lambda info: f"{info.name}-{info.variant_test_name}".strip("-"))
def test_no_result_is_wrong(info):
    counts, notes = opinfo.check(info, most=20)
    assert not notes["wrong"]
    if info.variant_test_name not in LACKING:
        assert counts["eager", "passed"], notes["refused"]
        assert counts["compiled", "passed"] or info.name in EAGER_ONLY, notes["refused"]
