import importlib.util

import pytest

if not (importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
