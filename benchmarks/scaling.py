"""Times `train_gpt` on ranks of one thread each. `run.py` starts this under `mpiexec`, and rank 0 prints JSON.

Rounds alternate between one rank that trains alone while the others sleep, all ranks training apart, which is the most
that the machine allows, and all ranks training together.
"""

import json
import statistics
import time

from runners import OURS, Entrant, in_pytorch_style

import gradkiln as gk
import gradkiln.distributed as dist

ROUNDS, STEPS = 15, 12


def _seconds_a_step(call):
    """Return the mean of the slowest rank. Without a call, this rank sleeps."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(STEPS if call else 0):
        call()
    dist.all_reduce(seconds := gk.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
    return seconds.item() / STEPS


def main():
    """Print the seconds of a step in each way, and the bytes of the gradients."""
    gk.set_num_threads(1)
    dist.init_process_group()
    (_, own), (_, shared) = (Entrant(OURS, "workloads", "train_gpt").load() for _ in range(2))
    shared = shared._replace(model=gk.nn.parallel.DistributedDataParallel(shared.model))
    apart, together = (in_pytorch_style(OURS, gk, work) for work in (own, shared))
    for _ in range(3):
        # The ranks have one batch, so their mean gradient is each one's own.
        if not gk.allclose(apart(), together(), rtol=1e-3):
            raise RuntimeError("training together gives another loss")
    ways = {"alone": apart if dist.get_rank() == 0 else None, "apart": apart, "together": together}
    rounds = [[_seconds_a_step(call) for call in ways.values()] for _ in range(ROUNDS)]
    figures = dict(zip(ways, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    if dist.get_rank() == 0:
        nbytes = sum(parameter.numel() * parameter.element_size() for parameter in own.model.parameters())
        print(json.dumps({"seconds": figures, "samples": len(own.inputs[0]), "bytes": nbytes}))


if __name__ == "__main__":
    main()
