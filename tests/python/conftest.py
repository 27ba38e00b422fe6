import gc
import shlex
import subprocess

import pytest
import torch
from support import TARGET, emulated
from torch import nn

if TARGET == "aarch64":
    emulated.install()

gc.set_threshold(50_000)  # Importing and exporting make many objects, and few are garbage.


def pytest_collection_finish():
    gc.freeze()  # What the imports made would slow every later collection.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.no_grad():
        yield


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        done = subprocess.run(["flambeau", *shlex.split(line)], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 20)

    def forward(self, x):
        return self.linear(x).relu()


@pytest.fixture
def layer(cli):
    """Leaves m.pt2 and m.flam in the working folder."""
    module, sizes = Layer(), ({0: torch.export.Dim("n", min=3, max=4096)},)
    torch.export.save(
        torch.export.export(module, (torch.randn(5, 4),), dynamic_shapes=sizes), "m.pt2"
    )
    cli("compile m.pt2 -o m.flam")
    return module


@pytest.fixture(autouse=True)
def _own_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMBEAU_CACHE", str(tmp_path / "cache"))
