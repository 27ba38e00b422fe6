"""Models that are linked into a program."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from support.onnx_graphs import parsed, randn
from support.programs import IS_ARM, ROOT, build, run_alone, shell
from torch import nn


def test_two_models_run_in_an_empty_root(tmp_path):
    shutil.copytree(Path(__file__).with_name("two_models"), tmp_path, dirs_exist_ok=True)
    first, x = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 5)), torch.ones(9, 64)
    program = torch.export.export(first, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, tmp_path / "first.pt2")
    weight = randn(64, 3) / 8
    graph = "f (float[n, 64] x) => (float[n, 3] y) { z = MatMul(x, w) y = Erf(z) }"
    (tmp_path / "2nd-model.onnx").write_bytes(parsed(graph, w=weight).SerializeToString())
    build(tmp_path)
    rows = [np.array(x.split(), "float32") for x in run_alone(tmp_path / "build/both").splitlines()]
    np.testing.assert_allclose(rows[0], first(x)[0], atol=1e-5)
    np.testing.assert_allclose(rows[1], torch.from_numpy(weight.sum(0)).erf(), atol=1e-5)


def test_an_object_file_has_one_global_symbol(cli, layer):
    cli("compile m.pt2 --emit object -o 3-d.o --target x86-64-v3,x86-64-v4")
    assert shell("nm -g 3-d.o").split()[1:] == ["D", "model_3_d_flam"]
    assert "model_3_d_flam;" in Path("3-d.h").read_text()
    Path("direct").mkdir()
    cli("compile m.flam --emit object -o again.o")
    cli("compile m.pt2 --emit object -o direct/again.o")
    assert Path("again.o").read_bytes() == Path("direct/again.o").read_bytes()


def test_what_cannot_be_an_object_file_is_refused(cli, layer):
    Path("mine.h").write_text("int mine;")
    assert "would replace mine.h" in cli("compile m.pt2 --emit object -o mine.o", 1)
    assert Path("mine.h").read_text() == "int mine;"
    assert "one for each" in cli("compile m.pt2 --emit object -o m.o --target x86-64-v3,aarch64", 1)
    assert "compiled already" in cli("compile m.flam --emit object -o m.o --quantize int8", 2)
    assert "--output" in cli("compile m.pt2 --emit object", 2)
    assert not list(Path().glob("*.o"))


@pytest.mark.slow
def test_a_static_resnet_classifies_a_photograph(tmp_path):
    shutil.copytree(ROOT / "examples/classify", tmp_path, dirs_exist_ok=True)
    shell(f"{sys.executable} export.py", cwd=tmp_path)
    build(tmp_path)
    pixels, photograph = load_sample_image("flower.jpg"), io.BytesIO()
    Image.fromarray(pixels).save(photograph, "ppm")
    program = tmp_path / "build/classify"
    chances = torch.export.load(tmp_path / "resnet.pt2").module()(torch.tensor(pixels))
    label = (tmp_path / "labels.txt").read_text().splitlines()[chances.argmax()]
    assert run_alone(program, input=photograph.getvalue()) == f"{chances.max():.0%} {label}\n"
    targets = "aarch64" if IS_ARM else "x86-64-v3,x86-64-v4"
    shell(f"flambeau compile resnet.pt2 -o m.flam --prefer size --target {targets}", cwd=tmp_path)
    assert program.stat().st_size - (tmp_path / "m.flam").stat().st_size < 2e6
