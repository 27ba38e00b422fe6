"""A program for each GPU generator: on OpenCL, under Oclgrind, and through NVRTC."""

import copy
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import ERRORS, GPU_TARGET, assert_same, check, export, relative_error
from support.generators import PROGRAMS, program
from torch import nn
from torch._subclasses import FakeTensorMode


def listing(cli, exported, options):
    torch.export.save(exported, "m.pt2")
    return cli(f"compile m.pt2 {options}")


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def _nvrtc():
    try:
        flambeau.compile(export(torch.neg, torch.ones(1)), target="cuda")
    except flambeau.UnsupportedError as error:
        pytest.skip(f"CUDA code is not compiled here: {error}")


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_generator_agrees_with_pytorch(name):
    check(*program(name), target=GPU_TARGET)


@pytest.mark.parametrize("name", ["softmax", "long_rows", "matmul", "compaction"])
def test_sizes_may_change(name):
    function, inputs = program(name)
    fewer = inputs[0][..., :3, :] if name == "matmul" else inputs[0][:, :3]
    check(function, inputs, (fewer.contiguous(), *inputs[1:]), dynamic=True, target=GPU_TARGET)


def test_a_failed_check_on_the_device_is_an_input_error():
    table, good, bad = torch.randn(5, 3), torch.tensor([4, 0]), torch.tensor([1, 5])
    model = check(F.embedding, (good, table), target=GPU_TARGET)
    with pytest.raises(flambeau.InputError, match="5"):
        model(bad, table)
    assert_same(model(good, table), table[good])


def test_state_and_strided_inputs_are_written():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, 2))

        def forward(self, x):
            return self.total.add_(x.mul_(2)) + 1

    x, y = torch.ones(2, 3).t(), torch.ones(2, 3).t()
    model, module = flambeau.compile(Counter(), (x.clone(),), target=GPU_TARGET), Counter()
    for _ in range(2):
        assert_same((model(x), x), (module(y), y))


@pytest.mark.parametrize("quantize", ERRORS)
def test_quantised_layers_are_close(quantize):
    layers = nn.Sequential(nn.Conv1d(96, 70, 3, padding=1), nn.Linear(35, 20))
    x = torch.randn(3, 96, 35)
    exported = torch.export.export(layers, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    model = flambeau.compile(exported, quantize=quantize, target=GPU_TARGET)
    for batch in (x, x[:1]):
        assert 0 < relative_error(model(batch), layers(batch)) < 2 * ERRORS[quantize]


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(301, 70), (19, 301)), (nn.Conv2d(5, 20, 3), (2, 5, 9, 9))]
)
def test_medium_precision_multiplies_bfloat16(layer, shape):
    x, theirs = torch.randn(shape), copy.deepcopy(layer)
    theirs.weight.copy_(theirs.weight.bfloat16())
    model = flambeau.compile(layer, (x,), precision="medium", target=GPU_TARGET)
    assert_same(model(x), theirs(x.bfloat16().float()))


def test_cudas_autocast_raises_and_lowers_what_its_own_lists_say(monkeypatch):
    """The export is of fake CUDA tensors, and the answer has the casts spelled out."""

    def steps(x, w, lower, widen):
        y = widen(F.linear(lower(x), lower(w)))
        norms = F.layer_norm(y, [8], w[0]), F.rms_norm(y, [8]), F.group_norm(y, 2), y.norm(dim=1)
        curves = y.exp(), y.pow(3), F.softplus(y), y.softmax(1), y.log_softmax(1)
        return *norms, *curves, y.sum(1), y.cumsum(1), torch.mv(lower(x), lower(w[0]))

    def under_autocast(x, w):
        with torch.autocast("cuda"):
            return steps(x, w, lambda x: x, lambda x: x)

    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with FakeTensorMode():
        fakes = torch.empty(3, 8, device="cuda"), torch.empty(8, 8, device="cuda")
    x, w = torch.randint(-4, 5, (3, 8)) / 4, torch.randint(-4, 5, (8, 8)) / 4  # No sum is rounded.
    model = flambeau.compile(export(under_autocast, *fakes))
    assert_same(model(x, w), steps(x, w, torch.Tensor.half, torch.Tensor.float))


@pytest.mark.parametrize("target", ["cuda", "opencl", "x86-64-v4-bf16"])
def test_only_the_policy_decides_the_compute_type(cli, target):
    halves = torch.randn(300, 300).half(), torch.randn(300, 300).half()
    spellings = (
        export(lambda a, b: a.float() @ b.float(), *halves),
        export(lambda a, b: a.to(dtype=torch.float32) @ b.to(dtype=torch.float32), *halves),
    )
    high = "tf32" if target == "cuda" else "full"
    for policy, expected in {"highest": "full", "high": high, "medium": "bf16"}.items():
        for stage in ("loops", "graph"):
            options = f"--target {target} --precision {policy} --emit {stage}"
            first, second = (listing(cli, each, options) for each in spellings)
            assert first == second
        assert re.findall(r'(?:left = |text = ")(full|tf32|bf16)', first) == [expected]


def test_matmuls_and_convolutions_have_policies_of_their_own(cli):
    layers = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(2), nn.Linear(900, 512))
    exported = export(layers, torch.randn(1, 64, 32, 32))
    for policy, types in {"conv=high": ["tf32", "full"], "matmul=high": ["full", "tf32"]}.items():
        graph = listing(cli, exported, f"--target cuda --precision {policy} --emit graph")
        assert re.findall(r'call\(%\d+, %\d+, %\d+\).*cublas.*text = "(\w+)"', graph) == types


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("name", PROGRAMS)
def test_cuda_kernels_compile_without_spills(cli, name):
    function, inputs = program(name)
    ptx = listing(cli, export(function, *inputs), "--target cuda --emit asm")
    assert set(re.findall(r"for '(sm_\d+)'", ptx)) == {"sm_80", "sm_90", "sm_100", "sm_120"}
    assert set(re.findall(r"(\d+) bytes spill", ptx)) == {"0"}
    if name in ("matmul", "attention"):  # Their tiles are in registers.
        assert set(re.findall(r"(\d+) bytes stack frame", ptx)) == {"0"}


@pytest.mark.usefixtures("_nvrtc")
def test_dynamic_sizes_bring_no_spills(cli):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    exported = export(layer, torch.randn(3, 9, 64), dynamic=True)
    ptx = listing(cli, exported, "--target cuda --emit asm")
    assert set(re.findall(r"(\d+) bytes spill", ptx)) == {"0"}


@pytest.mark.parametrize("place", ["pip's, beside the package", "pip's, by name", "a toolkit"])
def test_nvrtc_is_found_without_torch_or_the_loaders_cache(place, tmp_path):
    packages, toolkit = Path(torch.__file__).parents[1] / "nvidia", Path("/usr/local/cuda")
    if not list((toolkit if place == "a toolkit" else packages).glob("**/libnvrtc.so.13")):
        pytest.skip("that NVRTC is not installed")
    own = tmp_path / "flambeau/lib"
    own.mkdir(parents=True)
    shutil.copy(flambeau._runtime.library_path(), own)
    loader = "/lib64/ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", own
    program = Path(__file__).parents[3] / "examples/softmax.ir"
    command = [
        *loader,
        shutil.which("flambeau"),
        "compile",
        program,
        "--target",
        "cuda",
        "-o",
        own / "m",
    ]

    def compile_with(home):
        return subprocess.run(command, env={"CUDA_HOME": str(home)}, capture_output=True, text=True)

    assert "in CUDA_HOME" in compile_with(tmp_path).stderr
    home = {"pip's, by name": packages / "cu13", "a toolkit": toolkit}.get(place, tmp_path)
    if home == tmp_path:
        (tmp_path / "nvidia").symlink_to(packages)
    done = compile_with(home)
    assert done.returncode == 0, done.stderr


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_cuda_model_is_saved_without_a_gpu_but_does_not_load(tmp_path):
    model = flambeau.compile(export(torch.neg, torch.ones(3)), target="cuda")
    model.save(tmp_path / "m.flam")
    for action in (lambda: model(torch.ones(3)), lambda: flambeau.load(tmp_path / "m.flam")):
        with pytest.raises(flambeau.UnsupportedError, match=r"NVIDIA's driver|no CUDA device"):
            action()


def test_no_opencl_device_is_a_clear_error(tmp_path):
    flambeau.compile(export(torch.neg, torch.ones(3)), target="opencl").save(tmp_path / "m.flam")
    code = f"import flambeau; flambeau.load('{tmp_path}/m.flam')"
    message = run_python("-c", code, OCL_ICD_VENDORS=str(tmp_path)).stderr
    assert re.search(r"UnsupportedError: .*(no OpenCL device|needs an OpenCL driver)", message)


def test_a_gpu_shares_no_file_with_a_cpu():
    with pytest.raises(flambeau.UnsupportedError, match="cannot share a file"):
        flambeau.compile(export(torch.neg, torch.ones(3)), target="x86-64-v3,opencl")


@pytest.mark.skipif(GPU_TARGET != "cuda", reason="it needs an NVIDIA card")
def test_cuda_tensors_stay_on_the_device_and_on_their_stream():
    layer, x = nn.Linear(512, 512), torch.randn(512, 512)
    model = flambeau.compile(layer, (x,), target="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        y = model(x.cuda() * 2), model(x.cuda().t())
        assert y[0].is_cuda
        assert_same([each.cpu() for each in y], [layer(x * 2), layer(x.t())])


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_stray_access(tmp_path):
    (driver,) = Path("/usr/lib").glob("**/liboclgrind-rt-icd.so")
    log, here = tmp_path / "log", Path(__file__)
    done = run_python(
        *("-m", "pytest", f"{here}::test_each_generator_agrees_with_pytorch"),
        f"{here.parents[1] / 'nn/test_paged_cache.py'}::test_forks_on_a_gpu",
        OCL_ICD_VENDORS=str(driver),
        OCLGRIND_DATA_RACES="1",
        OCLGRIND_LOG=str(log),
    )
    assert (done.returncode, log.read_text()) == (0, ""), done.stdout
