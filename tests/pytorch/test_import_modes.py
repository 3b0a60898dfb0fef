"""`from_torch`: training and evaluation."""

import random

import numpy as np
import pytest
from importing import assert_close, assert_same_state, module_of, ours, seeded_pytorch  # noqa: F401

import gradkiln as gk

torch = pytest.importorskip("torch")
nn, export = torch.nn, torch.export.export


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(3), nn.Dropout()

    def forward(self, x):
        return self.norm(x), self.dropout(torch.ones(400)) + self.training


def test_a_module_keeps_both_modes_and_a_mixed_one(jit):
    model, x = Noisy(), torch.randn(5, 3)
    model.norm.eval()
    imported = gk.from_torch(model, (x,))
    assert [m.training for m in model.modules()] == [m.training for m in imported.modules()] == [True, False, True]
    assert not model._forward_hooks and model.norm.num_batches_tracked == 0
    call = jit(imported)
    for switch in (lambda m: m, lambda m: m.train(), lambda m: m.eval()):
        switch(model), switch(imported)
        normed, kept = call(ours(x))
        assert_close(normed, model(x)[0])
        assert set(kept.tolist()) == ({1, 3} if model.training else {1})
        assert gk.equal(kept, call(ours(x))[1]) != model.training
        model(x)
    assert_same_state(imported, model)
    imported.dropout.train()
    with pytest.raises(NotImplementedError, match="as a whole, but dropout is in the other mode"):
        call(ours(x))


def test_an_override_of_train_is_followed():
    class Frozen(Noisy):
        def train(self, mode=True):
            super().train(mode)
            self.norm.eval()
            return self

    model, x = Frozen(), torch.randn(5, 3)
    imported = gk.from_torch(model, (x,)).train()
    assert_close(imported(ours(x))[0], model.train()(x)[0])
    assert imported.dropout.training and not imported.norm.training


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(3)])
def test_a_program_has_only_the_mode_of_its_export(layer, is_training):
    imported = gk.from_torch(export(layer().train(is_training), (torch.ones(2, 3),)))
    with pytest.raises(NotImplementedError, match="give from_torch the PyTorch module itself"):
        imported.train(not is_training)
    assert imported.training is is_training is imported.train(is_training).training


def test_the_module_of_a_program_has_that_mode_too():
    x = torch.ones(2)
    imported = gk.from_torch(export(nn.Dropout().eval(), (x,)).module(), (x,))
    assert imported.eval()(gk.ones(2)).tolist() == [1, 1]
    with pytest.raises(NotImplementedError, match="has no training mode"):
        imported.train()


def test_a_program_whose_ops_have_no_mode_takes_any():
    model = nn.Sequential(nn.Dropout(0.0), nn.InstanceNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    x = torch.randn(3, 2, 4)
    imported = gk.from_torch(export(model, (x,)))
    assert_close(imported.train()(ours(x)), model.train()(x))
    assert_close(imported.eval()(ours(x)), model.eval()(x))


class Merging(nn.Linear):
    def train(self, mode=True):
        self.weight.data *= 2.0 ** (self.training - mode)
        return super().train(mode)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (module_of(lambda self, x: -x if self.training and torch.rand(()) < 0.5 else x + 1), "torch.export cannot"),
        (module_of(lambda self, x: -x if self.training and random.random() < 0.5 else x + 1), "draws from Python's"),
        (Merging(2, 2), r"train\(\) changes its weights"),
    ],
)
def test_a_mode_that_cannot_be_exported_fails_only_when_it_is_used(model, reason, capsys):
    before = random.getstate()
    imported = gk.from_torch(model.eval(), (torch.ones(2),))
    assert random.getstate() == before and not capsys.readouterr().err
    assert_close(imported(gk.ones(2)), model(torch.ones(2)))
    with pytest.raises(NotImplementedError, match=f"has no training mode: .*{reason}"):
        imported.train()


def test_a_draw_that_export_fixes_is_warned_of():
    with pytest.warns(UserWarning, match="draws from Python's or NumPy's generator"):
        gk.from_torch(module_of(lambda self, x: x * np.random.rand()), (torch.ones(2),))


def test_a_seed_that_export_drops_is_warned_of():
    def forward(self, x):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return x + torch.rand(2)

    before = torch.manual_seed(0).get_state()
    with pytest.warns(UserWarning, match="seeds PyTorch's generator"):
        gk.from_torch(module_of(forward), (torch.ones(2),))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_layer_drop_of_zero_does_not_keep_a_model_from_training():
    model = module_of(lambda self, x: -x if self.training and torch.rand([]) < 0.0 else x + self.training)
    assert gk.from_torch(model.eval(), (torch.ones(1),)).train()(gk.ones(1)).item() == 2


def test_each_mode_has_its_own_constants():
    tables = torch.zeros(2), torch.ones(2)
    imported = gk.from_torch(module_of(lambda self, x: x + tables[self.training]), (torch.ones(2),))
    assert imported(gk.ones(2)).tolist() == [2, 2] and imported.eval()(gk.ones(2)).tolist() == [1, 1]
