"""Training under `autocast` in bfloat16, to race against float32."""

from typing import NamedTuple

import numpy as np
from runners import OURS, Entrant

WORKLOADS = "train_gpt", "train_mlp", "train_cnn", "train_rnn"


def _in_autocast(T, model):
    class Mixed(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *args):
            with T.autocast("cpu", dtype=T.bfloat16):
                return self.model(*args)

    return Mixed()


class AutocastEntrant(NamedTuple):
    """A runner on a main workload whose forward pass lies within autocast."""

    library: str
    name: str

    @property
    def runner(self):
        """What the figures are called."""
        return f"{self.library} autocast"

    def load(self):
        """Return the library and the workload."""
        T, work = Entrant(self.library, "workloads", self.name).load()
        return T, work._replace(model=_in_autocast(T, work.model))

    def prepare(self, T, work):
        """Return a function that makes one call."""
        return Entrant(self.library, "workloads", self.name).prepare(T, work)


def entrants(name, peers):
    """Return gradkiln in float32, then the peers and gradkiln under autocast."""
    return [Entrant(OURS, "workloads", name), *(AutocastEntrant(library, name) for library in (*peers, OURS))]


def demo_loss(is_mixed):
    """Train as `gradkiln demo` does, and return the validation loss, which is taken in float32."""
    import gradkiln as gk
    from gradkiln.cli import demo

    alphabet, codes = np.unique(list(demo.read_text(None)), return_inverse=True)
    training, held_out = gk.from_numpy(codes).split([len(codes) - len(codes) // 10, len(codes) // 10])
    gk.distributed.init_process_group()
    gk.manual_seed(0)
    model = demo.GPT(len(alphabet))
    demo.train(_in_autocast(gk, model) if is_mixed else model, training, demo.STEPS)
    gk.distributed.destroy_process_group()
    return demo.validation_loss(model, held_out)
