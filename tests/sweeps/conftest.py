import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    """A test may edit a plugin, which a new command would then import afresh."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def launch(call, tmp_path):
    return lambda *flags, into=tmp_path / "sweep", **options: call(
        "sweep", "launch", *flags, "--output_dir", into, **options
    )
