"""Generated programs that read Python state which then changes."""

import os

import pytest
from state_programs import check

PARTS = 4
COUNT = int(os.environ.get("GRADKILN_TEST_EXAMPLES", "400"))


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.table
def test_compiled_equals_eager_after_every_change(part, prompt_shortcuts):
    had_effect = [check(seed) for seed in range(part, COUNT, PARTS)]
    assert sum(had_effect) > 0.8 * len(had_effect)
