"""Choosing an OpenCL device, and devices with less than PoCL has."""

import os
import re
import subprocess
import sys
from pathlib import Path

import flambeau
import pytest
import torch
from support import export

HERE = Path(__file__).parent


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    """The environment of a device without float64."""
    layer = tmp_path_factory.mktemp("layer") / "layer.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "limited_device.c", "-o", layer], check=True)
    return {"OPENCL_LAYERS": str(layer)}


@pytest.fixture
def model(cli):
    compiled = flambeau.compile(export(torch.neg, torch.ones(300)), target="opencl")
    compiled.save("m.flam")
    return compiled


def test_the_device_is_shown_and_can_be_chosen(model, cli, monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", "basic pthread")
    monkeypatch.setenv("FLAMBEAU_OPENCL_DEVICE", "none")
    names = dict(re.findall(r"^ +(\d+)  (.*)", cli("bench m.flam", status=1), re.MULTILINE))
    assert flambeau.device_name(model) in names.values()
    for wanted, number in ("1", "1"), (names["0"][:-1], "0"), (names["1"][1:], "1"):
        monkeypatch.setenv("FLAMBEAU_OPENCL_DEVICE", wanted)
        assert f"device       {names[number]}\n" in cli("bench m.flam --seconds 0.01")


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"OCL_ICD_VENDORS": "/nowhere"}, "there is no OpenCL device"),
        ({"MOST_THREADS": "128"}, "takes groups of 128 threads, and models need 256"),
        ({"MOST_ARGUMENT_BYTES": "24"}, "has 4 tensors and sizes for arguments"),
        ({"LARGEST_BUFFER": "1000"}, "a tensor needs 1200 bytes"),
    ],
)
def test_what_a_device_lacks_is_named(cli, limited, monkeypatch, setting, message):
    for name, value in (limited | setting).items():
        monkeypatch.setenv(name, value)
    assert message in cli("bench m.flam", status=1)


def test_a_device_without_float64(limited):
    done = run_python("-m", "pytest", HERE / "without_float64.py", **limited)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_stray_access(tmp_path):
    (driver,) = Path("/usr/lib").glob("**/liboclgrind-rt-icd.so")
    log = tmp_path / "log"
    done = run_python(
        *("-m", "pytest", f"{HERE}/test_gpu.py::test_each_generator_agrees_with_pytorch"),
        *("-k", "not (bfloat16 or decoding)"),
        f"{HERE.parent / 'nn/test_paged_cache.py'}::test_forks_on_a_gpu",
        OCL_ICD_VENDORS=str(driver),
        OCLGRIND_DATA_RACES="1",
        OCLGRIND_LOG=str(log),
    )
    assert (done.returncode, log.read_text()) == (0, ""), done.stdout
