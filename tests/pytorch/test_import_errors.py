"""`from_torch`: models, files and arguments that it refuses."""

import zipfile

import pytest
from importing import Report, from_file, module_of

import gradkiln as gk

torch = pytest.importorskip("torch")
nn, Dim, export = torch.nn, torch.export.Dim, torch.export.export


def test_one_error_lists_every_op_that_is_lacking():
    def forward(self, x):
        y = torch.linalg.eigvalsh(x) + torch.linalg.eigvalsh(x + 1)
        return torch.linalg.cholesky(x) + y

    with pytest.raises(NotImplementedError) as caught:
        gk.from_torch(module_of(forward), (torch.eye(2),))
    _, first, second, _ = str(caught.value).splitlines()
    line = forward.__code__.co_firstlineno
    assert "eigvalsh" in first and first.endswith(f"{__file__}:{line + 1} and 1 more")
    assert "cholesky" in second and second.endswith(f"{__file__}:{line + 2}")


def test_bad_files(tmp_path, caplog):
    path, model = tmp_path / "model.pt2", nn.Linear(8, 8)
    with pytest.raises(FileNotFoundError):
        gk.from_torch(path)
    torch.export.save(export(model, (torch.ones(8),)), path)
    whole, weights = path.read_bytes(), model.weight.detach().numpy().tobytes()
    for contents, message in [
        (b"text", "is not a .pt2 file"),
        (whole[:-100], "has been cut short"),
        (whole.replace(weights, weights[::-1]), "is damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(RuntimeError, match=message):
            gk.from_torch(path)
    torch.save(model.state_dict(), path)
    with pytest.raises(RuntimeError, match=r"written by torch\.save"):
        gk.from_torch(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")
    with pytest.raises(RuntimeError, match=r"cannot read .* as an exported program"):
        gk.from_torch(str(path))
    assert not [record for record in caplog.records if record.exc_info]


def test_a_file_names_the_class_that_must_be_registered(tmp_path, monkeypatch):
    program = export(module_of(lambda self, x: Report(x + 1)), (torch.ones(1),))
    assert from_file(program, tmp_path)(gk.ones(1)).loss.item() == 2
    torch.utils._pytree.treespec_loads.cache_clear()
    monkeypatch.delitem(torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, "no_such_package.Report")
    with pytest.raises(RuntimeError, match=r"returns a no_such_package\.Report; first import the module"):
        gk.from_torch(tmp_path / "model.pt2")


def test_bad_arguments():
    model, x = nn.Linear(2, 2), torch.ones(2)
    for args, error, message in [
        ((gk.nn.Linear(2, 2), (x,)), TypeError, "expected a torch.nn.Module, an ExportedProgram or the path"),
        ((model,), TypeError, "needs examples of its arguments"),
        ((model, x), TypeError, "example_args must be a tuple"),
        (("model.pt2", (x,)), TypeError, "give from_torch nothing else"),
        ((model, (torch.ones(3),)), RuntimeError, r"torch\.export cannot export this Linear"),
        ((nn.Linear(2, 2, device="meta"), (x.to("meta"),)), (TypeError, RuntimeError), "meta"),
    ]:
        with pytest.raises(error, match=message):
            gk.from_torch(*args)
    with pytest.raises(RuntimeError, match="must be at least 2 in the example"):
        gk.from_torch(model, (gk.ones(1, 2),), dynamic_shapes=({0: Dim("rows")},))


def test_a_failed_export_names_the_model_s_line_and_prints_nothing(capsys):
    with pytest.raises(RuntimeError, match=r"Caused by: .*test_import_errors\.py:\d+, in .* if x\.sum\(\) > 0"):
        gk.from_torch(module_of(lambda self, x: x if x.sum() > 0 else -x), (torch.ones(2),))
    assert not capsys.readouterr().err
