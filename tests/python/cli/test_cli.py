"""The `flambeau` command, and files of the wrong kind."""

import json
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import flambeau
import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, export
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


def test_a_shape_sets_every_input_that_shares_its_sizes(cli):
    class Masked(torch.nn.Module):
        def forward(self, ids, mask, past):
            return ids * mask[:, 1:] + past.sum()

    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=99)
    sizes = [(batch, length), (batch, length + 1), (torch.export.Dim("past"),)]
    examples = torch.ones(2, 5), torch.ones(2, 6), torch.ones(3)
    torch.export.save(torch.export.export(Masked(), examples, dynamic_shapes=sizes), "m.pt2")
    cli("compile m.pt2 -o m.flam")
    report = cli("bench m.flam --seconds 0 --shape ids=4,20")
    assert "mask: float32 [4, 21], past: float32 [3]" in report
    assert "refused" not in cli("inspect m.flam --shape mask=1,9")


def test_any_method_is_called_by_its_name(cli):
    class Two(flambeau.nn.Module):
        def forward(self, x):
            return x + 1

        def double(self, y):
            return y * 2

    spec = flambeau.nn.spec.Tensor(["n"], "float32")
    flambeau.nn.compile(Two(), {"forward": {"x": spec}, "double": {"y": spec}}).save("m.flam")
    np.save("y.npy", np.float32([1, 2]))
    cli("run m.flam --method double --input y=y.npy -o out.safetensors")
    assert safetensors.torch.load_file("out.safetensors")["output_0"].tolist() == [2, 4]
    for command in ("bench", "profile"):
        assert "y: float32 [7]" in cli(f"{command} m.flam --method double --shape y=7 --seconds 0")
    assert "double" in cli("bench m.flam --method triple", status=1)


def test_bench_makes_up_inputs(cli, layer):
    assert "x: float32 [2, 4]" in cli("bench m.flam --seconds 0")
    report = cli("bench m.flam --seconds 0.01 --shape x=9,4")
    assert all(word in report for word in ("x: float32 [9, 4]", "p99", "calls/s", "load", "MB"))
    assert "expected a shape" in cli("bench m.flam --shape x=big", status=1)
    assert "size 4, got 5" in cli("bench m.flam --shape x=9,5", status=1)


def test_profile_models_more_cores_than_there_are(cli, layer):
    def tasks(cores):
        report = cli(f"profile m.flam --seconds 0 --shape x=800,4 --cores {cores}")
        assert re.search(rf"by the model, [\d.]+ ms on {cores} cores: a speed-up of", report)
        assert "memory bandwidth is left out" in report
        return int(re.search(r"x +(\d+) +contraction_\d+ +linear", report)[1])

    assert tasks(2) < 32 < tasks(64)
    assert "--cores" in cli("profile m.flam --cores 0", status=2)


def test_profile_names_each_launch_and_counts_its_work(cli, layer):
    report = cli("profile m.flam --seconds 0 --shape x=10,4 --trace trace.json")
    assert re.search(r"contraction_\d+ +linear +test_cli\.py:\d+", report)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    product = next(event["args"] for event in events if "contraction" in event["name"])
    assert 2 * 10 * 4 * 20 <= product["operations"] <= 2 * 10 * 5 * 20


def test_each_stage_can_be_shown(cli, layer):
    stages = {"graph": "contraction(", "loops": "lanes 16", "llvm": "@llvm.fma", "asm": "vfmadd"}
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
    assert "replace m.pt2" in cli("compile m.pt2 -o m.pt2", status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "line", ["", "fly", "compile m.pt2", "compile m.pt2 --emit x", "run m.flam --input x -o y"]
)
def test_bad_usage_ends_with_status_two(cli, line):
    assert "--help" in cli(line, status=2)


def test_ops_lists_the_table(cli):
    assert {"aten.add", "aten.group_norm", "aten.lstm"} <= set(cli("ops").split())


def test_one_file_holds_two_targets_over_one_copy_of_the_weights(cli):
    module, x = nn.Linear(512, 512), randn(9, 512)
    torch.export.save(torch.export.export(module, (x,)), "big.pt2")
    cli("compile big.pt2 -o both.flam --target x86-64-v3,x86-64-v4")
    assert Path("both.flam").stat().st_size < 1.25 * module.weight.nbytes
    assert_same(flambeau.load("both.flam")(x), module(x))
    flags = set(Path("/proc/cpuinfo").read_text().split())
    best = "x86-64-v4" if "avx512vl" in flags else "x86-64-v3"
    assert re.search(rf"target +{best},", cli("bench both.flam --seconds 0"))
    if "avx512_bf16" not in flags:
        cli("compile big.pt2 -o newer.flam --target x86-64-v4-bf16")
        assert "this processor cannot run" in cli("bench newer.flam", status=1)


def test_tuning_resumes_and_compile_uses_its_records(cli, layer):
    command = "tune m.pt2 -o m.tuning --shape x=300,4"
    first = cli(f"{command} --seconds 0.001")
    left = int(re.findall(r"^0 candidates tried, (\d+) left", first)[0])
    tried = int(cli(command).split()[0])
    assert tried >= left > 0
    assert cli(command).startswith("0 candidates tried, 0 left")

    records = json.loads(Path("m.tuning").read_text())
    assert sum(len(record["tried"]) for record in records["records"]) == tried
    for record in records["records"]:
        record["settings"] = {"rows": 54, "from_a_later_release": 1}
    Path("m.tuning").write_text(json.dumps(records))
    assert cli("compile m.pt2 --emit loops --tuning m.tuning") != cli("compile m.pt2 --emit loops")
    x = randn(300, 4)
    tuned = flambeau.compile("m.pt2", tuning="m.tuning")
    assert torch.equal(tuned(x)["y"], flambeau.load("m.flam")(x)["y"])


def test_tuning_checks_a_kernel_with_several_results(cli):
    def function(x, w):
        y = x @ w
        return y, y @ w

    torch.export.save(export(function, *randn(2, 128, 128)), "m.pt2")
    options = "m.pt2 --precision medium --target x86-64-v4-bf16,x86-64-v3"
    assert re.search(r"f32\[.*, %\d+: bf16\[.* = fused", cli(f"compile {options} --emit graph"))
    assert int(cli(f"tune {options} -o m.tuning --seconds 2").split()[0]) > 0


def test_a_file_that_holds_no_records_is_left_alone(cli, layer):
    assert "does not hold tuning records" in cli("tune m.pt2 -o m.flam", status=1)
    Path("new.tuning").write_text('{"flambeau_tuning": 2}')
    assert "upgrade Flambeau" in cli("tune m.pt2 -o new.tuning", status=1)


def test_a_processor_is_judged_by_its_features_and_not_its_maker(cli, layer):
    def run_on(processor):
        command = ["flambeau", "run", "m.flam", "--input", "x=x.npy", "-o", "out"]
        command[:1] = ["qemu-x86_64", "-cpu", processor, shutil.which("flambeau")]
        return subprocess.run(command, capture_output=True, text=True)

    np.save("x.npy", randn(3, 4).numpy())
    cli("compile m.pt2 -o m.flam --target x86-64-v3,x86-64-v4")
    assert run_on("Dhyana").returncode == 0
    assert "x86-64-v3" in run_on("Nehalem").stderr.splitlines()[-1]


def test_the_module_is_shown_after_any_pass(cli, layer):
    before, after = (cli(f"compile m.pt2 --emit after={x}") for x in ("find_attention", "fuse"))
    assert ["matmul(" in before, "fused(" in before, "fused(" in after] == [True, False, True]
    assert "lower_contractions" in cli("compile m.pt2 --emit after=nothing", status=1)


def test_a_listing_refuses_a_pattern_that_matches_nothing(cli):
    torch.export.save(export(torch.nn.Linear(64, 64), torch.randn(4, 64)), "m.pt2")
    assert "matches no module" in cli("compile m.pt2 --quantize int8 --keep head --emit graph", 1)
