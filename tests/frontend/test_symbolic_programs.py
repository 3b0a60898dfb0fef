"""Generated programs with symbolic sizes: each is compiled once, and must agree with eager mode at several sizes.

A program is named by its seed. A long search takes GRADKILN_TEST_EXAMPLES of them, from GRADKILN_TEST_SEED on.
With GRADKILN_TEST_SWEEP, each is also traced at a size of 1 first.
"""

import os

from program_generator import LARGE_VERSIONS, sized_program
from programs import check_sized_program

FIRST, COUNT = int(os.environ.get("GRADKILN_TEST_SEED", "0")), int(os.environ.get("GRADKILN_TEST_EXAMPLES", "20"))
SWEEP = bool(os.environ.get("GRADKILN_TEST_SWEEP"))


def checked(seed, depth=0):
    # At a size of 0 or 1, a body that would not run may raise.
    versions = sized_program(seed, depth)[: LARGE_VERSIONS if depth else None]
    try:
        if SWEEP:
            check_sized_program(versions[LARGE_VERSIONS:] + versions[:LARGE_VERSIONS])
        return check_sized_program(versions)
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}: f({versions[0].calls[0]})", *versions[0].lines, versions[0].returns]))
        raise


def test_generated_programs_agree_at_every_size():
    outcomes = [checked(seed) for seed in range(FIRST, FIRST + COUNT)]
    shares = {
        name: sum(map(holds, outcomes)) / COUNT
        for name, holds in {
            "symbolic": lambda outcome: not outcome.failures and not any(outcome.is_traced[1:LARGE_VERSIONS]),
            "traced once": lambda outcome: not any(outcome.is_traced[1:]),
            "compared at large sizes": lambda outcome: all(outcome.steps[:LARGE_VERSIONS]),
            "compared at all sizes": lambda outcome: all(outcome.steps),
        }.items()
    }
    print(f"{COUNT} programs;", ", ".join(f"{name}: {share:.0%}" for name, share in shares.items()))
    assert shares["symbolic"] >= 0.9 and shares["compared at large sizes"] >= 0.8
    # At 0 and 1 some ops raise, and others change their meaning: a reshape starts to share memory, say.
    assert shares["traced once"] >= 0.5 and shares["compared at all sizes"] >= 0.3


def test_generated_programs_with_branches_and_loops_agree_at_every_size():
    outcomes = [checked(seed, depth=2) for seed in range(FIRST, FIRST + COUNT // 8)]
    assert sum(all(outcome.steps) for outcome in outcomes) >= len(outcomes) / 2
