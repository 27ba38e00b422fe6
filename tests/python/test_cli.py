"""The `flambeau` command, and files of the wrong kind."""

import json
import re
import zipfile
from pathlib import Path

import flambeau
import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same
from torch import nn, randn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 20)

    def forward(self, x):
        return {"y": self.linear(x).relu(), "positive": x > 0}


@pytest.fixture
def layer(cli):
    module = Layer()
    program = torch.export.export(
        module, (randn(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    torch.export.save(program, "m.pt2")
    cli("compile m.pt2 -o m.flam")
    return module


def test_runs_on_npy_and_safetensors(cli, layer):
    x = randn(7, 4)
    np.save("x.npy", np.asfortranarray(x))
    safetensors.torch.save_file({"x": x}, "x.safetensors")
    for inputs in "--input x=x.npy", "--inputs x.safetensors --threads 3":
        cli(f"run m.flam {inputs} -o out.safetensors")
        saved = safetensors.torch.load_file("out.safetensors")
        assert_same([saved["y"], saved["positive"]], layer(x))


def test_wrong_inputs_are_named(cli, layer):
    np.save("x.npy", np.zeros((2, 4)))
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    for inputs, message in [
        ("--input x=x.npy", "input 'x': expected dtype float32, got float64"),
        ("--input z=x.npy", "input 'x' is missing"),
        ("--input x=x.npy --input z=x.npy", "there is no input 'z'"),
        ("--input x=short.npy", "short.npy: cannot read it as a .npy file"),
        ("--inputs x.npy", "x.npy: cannot read it as safetensors"),
    ]:
        assert message in cli(f"run m.flam {inputs} -o out.safetensors", status=1)
    assert not Path("out.safetensors").exists()


def test_bench_makes_up_inputs(cli, layer):
    assert "x: float32 [2, 4]" in cli("bench m.flam --seconds 0")
    report = cli("bench m.flam --seconds 0.01 --shape x=9,4")
    assert all(word in report for word in ("x: float32 [9, 4]", "p99", "calls/s", "load", "MB"))
    assert "expected a shape" in cli("bench m.flam --shape x=big", status=1)
    assert "size 4, got 5" in cli("bench m.flam --shape x=9,5", status=1)


def test_profile_names_each_launch_and_counts_its_work(cli, layer):
    report = cli("profile m.flam --seconds 0 --shape x=10,4 --trace trace.json")
    assert re.search(r"packed_matmul_\d+ +linear +test_cli\.py:\d+", report)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    product = next(event["args"] for event in events if "matmul" in event["name"])
    assert 2 * 10 * 4 * 20 <= product["operations"] <= 2 * 10 * 5 * 20


def test_a_file_of_each_released_format_runs():
    paths = sorted(Path(__file__).parents[1].glob("artifacts/*.flam"))
    assert paths
    for path in paths:
        model, x = flambeau.load(path), torch.arange(8.0).view(2, 4)
        assert_same([model(x), model(x)], [x.sin() + 1, x.sin() + 2])
        with pytest.raises(flambeau.InputError, match="between 0 and 9, got 10"):
            model(torch.zeros(10, 4))


def test_each_stage_can_be_shown(cli, layer):
    stages = {"graph": "packed_matmul(", "loops": "lanes 16", "llvm": "@llvm.fma", "asm": "vfmadd"}
    for stage, sign in stages.items():
        assert sign in cli(f"compile m.pt2 --emit {stage}")


def test_text_ir_compiles(cli, layer):
    cli("compile m.pt2 --emit imported -o m.ir")
    cli("compile m.ir -o again.flam --reference")
    x = randn(3, 4)
    assert_same(flambeau.load("again.flam")(x), layer(x))


def test_files_of_other_kinds_are_recognised(cli, layer):
    torch.save(layer.state_dict(), "checkpoint.pt")
    with zipfile.ZipFile("script.pt", "w") as archive:
        archive.writestr("script/data.pkl", "")
        archive.writestr("script/constants.pkl", "")
    with zipfile.ZipFile("old.pt2", "w") as archive:
        archive.writestr("serialized_exported_program.json", "{}")
    Path("cut.pt2").write_bytes(Path("m.pt2").read_bytes()[:-99])
    Path("empty.pt2").touch()
    for name, message in {
        "missing.pt2": "No such file",
        "checkpoint.pt": "torch.save checkpoint",
        "script.pt": "TorchScript",
        "old.pt2": "older than 2.9",
        "cut.pt2": "truncated",
        "empty.pt2": "empty file",
        "m.flam": "flambeau run",
    }.items():
        assert message in cli(f"compile {name} -o out.flam", status=1)
        with pytest.raises(flambeau.FormatError, match=f"{name}.*{message}"):
            flambeau.compile(name)
    with pytest.raises(flambeau.FormatError, match="flambeau compile"):
        flambeau.load("m.pt2")


def test_a_failed_compile_leaves_the_old_output(cli, layer):
    Path("bad.ir").write_text('constant "w" %w: f32[2] main { return (%w) }')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "has no data" in cli("compile bad.ir -o m.flam", status=1)
    assert "replace the model" in cli("compile m.pt2 -o m.pt2", status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "line", ["", "fly", "compile m.pt2", "compile m.pt2 --emit x", "run m.flam --input x -o y"]
)
def test_bad_usage_ends_with_status_two(cli, line):
    assert "--help" in cli(line, status=2)


def test_ops_lists_the_table(cli):
    assert {"aten.add", "aten.group_norm", "aten.lstm"} <= set(cli("ops").split())
