"""PyTorch's own samples of each op that gradkiln has. `tests/support/opinfo.py` runs all of them."""

import pytest

pytest.importorskip("torch")
import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")
PINNED = opinfo.pinned()


def test_every_entry_is_pinned():
    assert sorted(map(opinfo.name_of, opinfo.infos())) == list(PINNED)


@pytest.mark.parametrize("info", opinfo.infos(), ids=opinfo.name_of)
def test_no_result_is_wrong_and_no_count_has_moved(info):
    counts, notes = opinfo.check(info, opinfo.TESTED)
    assert not notes["wrong"]
    assert opinfo.name_of(info) in PINNED, f"run tests/support/opinfo.py --pin {info.name}"
    expected = PINNED[opinfo.name_of(info)]
    moved = {column: f"{expected[column]} -> {counts[column]}" for column in (counts - expected) | (expected - counts)}
    assert not moved, f"{moved}; if that is meant, run tests/support/opinfo.py --pin. Refused: {set(notes['refused'])}"
