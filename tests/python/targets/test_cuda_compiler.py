"""Compiling for CUDA, with the real NVRTC. Nothing here runs a kernel."""

import math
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
from support import assert_same, export
from support.gpu_programs import ALL_PROGRAMS, paged_attention, program
from torch import nn
from torch._subclasses import FakeTensorMode


def listing(cli, exported, options):
    torch.export.save(exported, "m.pt2")
    return cli(f"compile m.pt2 {options}")


@pytest.fixture(scope="module")
def _nvrtc():
    try:
        flambeau.compile(export(torch.neg, torch.ones(1)), target="cuda")
    except flambeau.UnsupportedError as error:
        pytest.skip(f"CUDA code is not compiled here: {error}")


@pytest.mark.sweep
@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("name", ALL_PROGRAMS)
def test_cuda_kernels_compile_without_spills(cli, name):
    function, inputs = program(name)
    ptx = listing(cli, export(function, *inputs), "--target cuda --emit asm")
    assert set(re.findall(r"for '(sm_\d+)'", ptx)) == {"sm_80", "sm_90", "sm_100", "sm_120"}
    assert set(re.findall(r"(\d+) bytes spill", ptx)) == {"0"}
    if name not in ("fft", "factorisations", "special"):  # Their arrays are in registers.
        assert set(re.findall(r"(\d+) bytes stack frame", ptx)) == {"0"}
    assert ("mma.sync" in ptx) == ("half" in name or "float16" in name)
    if name == "wide_rows":
        assert all(each in ptx for each in ("shfl.sync", "ld.global.nc.v4", "st.global.v4"))


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("is_paged", [False, True])
def test_the_machine_code_of_attention_is_for_tensor_cores(is_paged, tmp_path):
    tools = Path(torch.__file__).parents[1] / "triton/backends/nvidia/bin"
    if not (tools / "nvdisasm").exists():
        pytest.skip("there is no disassembler")
    function, inputs = program("bfloat16_attention")
    if is_paged:
        paged_attention("bfloat16", "cuda", 8, 2, 128).save(tmp_path / "m.flam")
    else:
        flambeau.compile(export(function, *inputs), target="cuda").save(tmp_path / "m.flam")
    cubins = (tmp_path / "m.flam").read_bytes().split(b"\x7fELF")[1:]
    assert len(cubins) == 4
    for cubin in cubins:
        (tmp_path / "cubin").write_bytes(b"\x7fELF" + cubin)
        code = subprocess.check_output([tools / "nvdisasm", tmp_path / "cubin"], text=True)
        assert "HMMA.16816.F32.BF16" in code
        assert " STL" not in code  # Nothing spills.
        assert not is_paged or "LDG.E.128" in code


@pytest.mark.usefixtures("_nvrtc")
def test_a_quantised_gemv_has_one_load_of_its_weights_for_all_its_rows(cli):
    exported, options = (
        export(nn.Linear(1024, 64), torch.randn(4, 1024)),
        "--target cuda --quantize int4",
    )
    kernel = listing(cli, exported, f"{options} --emit loops").split("kernel ")[-1]
    assert re.findall(r"(\w+ \d+ of \w+\[0\] = )?in_2\[", kernel) == ["copy 4 of run[0] = "]
    assert set(
        re.findall(r"(\d+) bytes spill", listing(cli, exported, f"{options} --emit asm"))
    ) == {"0"}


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
        assert re.findall(r"contraction.*left = (\w+)", graph) == types[:1]  # Nothing is unfolded.
        assert re.findall(r'call\(%\d+, %\d+, %\d+\).*cublas.*text = "(\w+)"', graph) == types[1:]


@pytest.mark.parametrize("padding", [0, 1])
def test_no_policy_unfolds_a_convolution_into_memory(cli, padding):
    exported = export(nn.Conv2d(64, 64, 3, padding=padding), torch.randn(2, 64, 32, 32))
    for policy in ("highest", "high", "medium"):
        graph = listing(cli, exported, f"--target cuda --precision {policy} --emit graph")
        stored = re.findall(r"^  %\d+: \w+\[(.*?)\] =", graph.split("main {")[1], re.MULTILINE)
        assert max(math.prod(map(int, shape.split(","))) for shape in stored) <= 2 * 64 * 34 * 34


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


def test_a_driver_for_twelve_gets_that_nvrtc_though_there_is_a_newer(tmp_path):
    """The emulator is both the driver and the older NVRTC, whose cubins are only text."""
    root, newer = Path(__file__).parents[3], Path("/usr/local/cuda/lib64/libnvrtc.so.13")
    emulator = root / "build/default/tests/cuda/emulator/libcuda.so.1"
    if not (emulator.exists() and newer.exists()):
        pytest.skip("it needs the emulator, and a toolkit of 13")
    (tmp_path / "lib64").symlink_to(newer.parent)
    (tmp_path / "lib").mkdir()
    for name in ("libnvrtc.so.12", "libnvrtc-builtins.so.12.8"):
        shutil.copy(emulator, tmp_path / "lib" / name)

    def kinds_of_cubin():
        loader = "/lib64/ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", tmp_path
        arguments = (
            "compile",
            root / "examples/softmax.ir",
            "--target",
            "cuda",
            "-o",
            tmp_path / "m",
        )
        command = [*loader, shutil.which("flambeau"), *arguments]
        subprocess.run(command, env={"CUDA_HOME": str(tmp_path)}, check=True)
        return set(re.findall(b"\x7fELF|// A cubin", (tmp_path / "m").read_bytes()))

    assert kinds_of_cubin() == {b"\x7fELF"}
    shutil.copy(emulator, tmp_path)
    assert kinds_of_cubin() == {b"// A cubin"}


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_cuda_model_is_saved_without_a_gpu_but_does_not_load(tmp_path):
    model = flambeau.compile(export(torch.neg, torch.ones(3)), target="cuda")
    model.save(tmp_path / "m.flam")
    for action in (lambda: model(torch.ones(3)), lambda: flambeau.load(tmp_path / "m.flam")):
        with pytest.raises(flambeau.UnsupportedError, match=r"NVIDIA's driver|no CUDA device"):
            action()


@pytest.mark.usefixtures("_nvrtc")
def test_the_toolkits_stub_has_each_function_of_the_driver_that_is_asked_for(tmp_path):
    stub = Path("/usr/local/cuda/lib64/stubs/libcuda.so")
    if not stub.exists():
        pytest.skip("there is no toolkit")
    (tmp_path / "libcuda.so.1").symlink_to(stub)
    flambeau.compile(export(torch.neg, torch.ones(3)), target="cuda").save(tmp_path / "m.flam")
    command = [sys.executable, "-c", f"import flambeau; flambeau.load('{tmp_path}/m.flam')"]
    done = subprocess.run(
        command, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, capture_output=True
    )
    assert b"there is no CUDA device to use" in done.stderr


def test_a_default_device_does_not_reach_the_weights():
    layer, x = nn.Linear(3, 2), torch.randn(1, 3)
    exported = export(layer, x)
    with torch.device("meta"):
        model = flambeau.compile(exported)
    assert_same(model(x), layer(x))


def test_a_result_on_a_gpu_is_in_memory_that_pytorch_owns(monkeypatch):
    model, x = flambeau.compile(export(torch.neg, torch.ones(3))), torch.ones(3)
    with FakeTensorMode():
        foreign = torch.empty(3, device="cuda")
    monkeypatch.setattr(torch._C, "_from_dlpack", lambda _: foreign)
    y = model(x)
    assert y.is_cuda
    assert not torch._C._is_alias_of(y, foreign)


def test_a_gpu_shares_no_file_with_a_cpu():
    with pytest.raises(flambeau.UnsupportedError, match="cannot share a file"):
        flambeau.compile(export(torch.neg, torch.ones(3)), target="x86-64-v3,opencl")
