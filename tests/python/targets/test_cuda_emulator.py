"""What only the emulator of tests/cuda can show. They run under scripts/on-cuda-emulator."""

import contextlib
import ctypes
import json
import os
import re
from pathlib import Path

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import export, relative_error
from support.gpu_programs import program
from support.language import greedy, random_ids, save_tiny
from torch import nn

pytestmark = pytest.mark.skipif(
    "emulator" not in os.environ.get("LD_LIBRARY_PATH", ""), reason="it needs the emulator"
)


class Counts(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("waits", "kernels", "graphs"))


@contextlib.contextmanager
def counting():
    ask = ctypes.CDLL("libcuda.so.1").emulator_counts
    ask.restype = ctypes.POINTER(Counts)
    counts = ask().contents
    counts.waits = counts.kernels = counts.graphs = 0
    yield counts


def test_each_policy_has_the_error_of_its_type_however_the_cast_is_spelled():
    a, b = torch.randn(2, 1024, 1024).double()
    a, b = a.clone(), b.clone()
    spellings = (
        (lambda a, b: a.float() @ b.float()),
        (lambda a, b: a.to(torch.float32) @ b.to(torch.float32)),
    )
    for policy, error in {"highest": 5.7e-7, "high": 2.9e-4, "medium": 2.3e-3}.items():
        first, second = (
            flambeau.compile(export(each, a, b), target="cuda", precision=policy)(a, b)
            for each in spellings
        )
        assert first.equal(second)
        assert relative_error(first, a @ b) == pytest.approx(error, rel=0.1)


def test_a_convolution_rounds_to_tf32_and_keeps_nan():
    layer, x = nn.Conv2d(16, 40, 3, bias=False), torch.randn(2, 16, 12, 11)
    model = flambeau.compile(layer, (x,), target="cuda", precision="high")
    assert relative_error(model(x), layer(x)) == pytest.approx(2.9e-4, rel=0.1)
    x.view(torch.int32)[0, 3, 5, 5], x.view(torch.int32)[1, 0, 0, 0] = 0x7FFFFFFF, 0x7F800001
    assert model(x).isnan().equal(layer(x).isnan())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_library_multiplies_each_type(dtype):
    x, w = torch.randn(2, 64, 512).to(dtype), torch.randn(256, 512).to(dtype)
    model = flambeau.compile(export(F.linear, x, w), target="cuda")
    assert not any("contraction" in name for name in model._native.kernels)
    assert relative_error(model(x, w), x.double() @ w.double().t()) < 4 * torch.finfo(dtype).eps


def test_a_decoder_gives_transformers_tokens_with_one_wait_and_one_graph_for_each(tmp_path):
    model = save_tiny(tmp_path, "llama")
    llm, prompts = flambeau.llm.compile(tmp_path, target="cuda"), random_ids(5, 260)
    replies = llm.generate(prompts, 12)
    assert replies == [greedy(model, prompt, 12) for prompt in prompts]
    for _ in range(2):
        with counting() as counts:
            llm.generate(prompts[0], 10)
    assert (counts.waits, counts.graphs, counts.kernels) == (10, 10, 0)


def test_tuning_tries_each_knob_and_none_changes_a_bit(cli):
    def layers(q, k, v):
        y = program("bfloat16_attention")[0](q, k, v)
        return F.layer_norm((y @ y.mT).float(), [19]), y.float() @ v[0, 0].float().t(), -q

    torch.export.save(export(layers, *program("bfloat16_attention")[1]), "m.pt2")
    assert re.search(r"\d+ candidates tried, 0 left", cli("tune m.pt2 --target cuda -o m.tuning"))
    records = json.loads(Path("m.tuning").read_text())["records"]
    knobs = {knob for record in records for knob, _ in record["tried"]}
    assert knobs == {"threads", "neighbours", "tile_rows", "tile_columns", "tile_queries"}
