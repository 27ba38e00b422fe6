"""What shipping a model relies on. scripts/check-wheel runs these against the wheel too."""

import pytest
import torch
from torch import nn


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
