"""Runs the manual's listings, page by page, on tiny models that go by the names in the text."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import flambeau
import numpy as np
import openai
import pytest
import safetensors.torch
import torch
from support.encoders import save_classifier, save_encoder
from support.language import SMOL, byte_tokenizer, save_tiny
from support.listings import ROOT, listings_of
from support.onnx_graphs import parsed, randn
from support.parrot import save_parrot
from support.programs import shell
from support.server import serving
from support.speech import save_tiny_whisper
from torch import nn

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *(f"docs/{x.name}" for x in sorted(ROOT.glob("docs/*.md")) if x.stem != "tutorial"),
]
# These need a program or a device that the test machine may lack, or are one of CI's own steps.
ELSEWHERE = {
    "x.cuda()": torch.cuda.is_available(),
    "--target cuda": bool(shutil.which("nvcc") or Path("/usr/local/cuda").exists()),
    "upstream flambeau": bool(shutil.which("nginx")),
    "photograph": False,  # llm/test_images.py
    ".gguf": False,  # llm/test_quantised_checkpoints.py
    "from ray import": False,  # installed/test_installed.py
    "CMAKE_PREFIX_PATH": False,  # Likewise.
    "build/aarch64": False,  # scripts/check-aarch64
    "flambeau-gpu.run": False,  # scripts/check-wheel
    "-m random_programs": False,  # scripts/check-new-seed
}


@torch.library.custom_op("mylib::moving_sum", mutates_args=())
def moving_sum(x: torch.Tensor, width: int) -> torch.Tensor:
    return nn.functional.pad(x, (width - 1, 0)).unfold(1, width, 1).sum(2)


@torch.library.custom_op("mylib::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0, 1)


moving_sum.register_fake(lambda x, width: torch.empty_like(x))
reverse.register_fake(torch.empty_like)


class Custom(nn.Module):
    def forward(self, x):
        return reverse(moving_sum(x, 3))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128)) for _ in range(2)))
        self.head = nn.Linear(128, 128)

    def forward(self, x):
        return self.head(self.blocks(x).relu())


def save_language_models(text):
    """Tiny ones, in folders that have the names in the text. Returns the text's variables."""

    def chatting(folder):
        save_tiny(folder, "llama", vocab_size=3200, num_hidden_layers=1, max_position_embeddings=99)
        byte_tokenizer().save_pretrained(folder)

    def hearing(folder):
        save_tiny_whisper(folder)
        byte_tokenizer().save_pretrained(folder)

    for name, save in {
        SMOL: chatting,
        "ibm-granite/granite-4.0-350m": save_parrot,
        "openai/whisper-tiny": hearing,
        "sentence-transformers/all-MiniLM-L6-v2": lambda x: save_encoder(x, "bert"),
        "cross-encoder/ms-marco-MiniLM-L6-v2": lambda x: save_classifier(x, "bert", 1),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": lambda x: save_classifier(
            x, "bert", 2
        ),
    }.items():
        if name in text:
            save(name)
    with wave.open("talk.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(2000))
    Path("notes.txt").write_text("Some notes.")
    Path("labels.txt").write_text("cat\ndog\n")
    return {"name_or_folder": SMOL, "samples": np.zeros(999, np.float32)}


def prepare(page):
    """Writes the files that the page takes for granted, and gives its variables."""
    module, x = Network().eval(), torch.randn(2, 128)
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    for name in "model", "encode", "step":
        torch.export.save(program, f"{name}.pt2")
    model = flambeau.compile(program)
    model.save("model.flam")
    np.save("x.npy", x.numpy())
    for name in "in", "a", "b":
        safetensors.torch.save_file({"x": torch.randn_like(x)}, f"{name}.safetensors")
    names = {"flambeau": flambeau, "torch": torch, "openai": openai, "x": x, "program": program}
    names |= {"y": torch.randn_like(x), "z": torch.randn_like(x)}
    names |= {"module": module, "model": model if "pipelines" in page else module}
    names |= save_language_models((ROOT / page).read_text("utf-8"))
    if "model.onnx" in (ROOT / page).read_text("utf-8"):
        graph = "f (float[n, 128] x) => (float[n, 128] y) { y = MatMul(x, w) }"
        Path("model.onnx").write_bytes(parsed(graph, w=randn(128, 128)).SerializeToString())
    if page == "docs/nn.md":
        layers = nn.ModuleDict({"hidden": nn.Linear(784, 256), "out": nn.Linear(256, 10)})
        safetensors.torch.save_file(layers.state_dict(), "weights.safetensors")
        shutil.copy(ROOT / "tests/python/nn/without_torch/tally.c", ".")
        names |= {"x": torch.randn(2, 784), "torch_module": Custom()}
    return names


def run_shell(line, stack, addresses):
    words = [x for x in shlex.split(line, comments=True) if not re.match("[A-Z_]+=", x)]
    if words[0].startswith(("scripts/", ".ci/")):
        assert os.access(ROOT / words[0], os.X_OK)
    elif words[:2] == ["flambeau", "serve"]:
        addresses.append(stack.enter_context(serving(*words[2:], key=None)).port)
    else:
        line = re.sub("^python", sys.executable, line).replace("--seconds 300", "--seconds 1")
        line = re.sub("^flambeau (bench|profile)", r"\g<0> --seconds 0.1", line)
        subprocess.run(line, shell=True, check=True, stdin=subprocess.DEVNULL, timeout=300)


def check_console(text, cli):
    """Three dots stand for anything, and spacing does not count."""
    command, shown = text.removeprefix("$ flambeau ").split("\n", 1)
    printed = " ".join(cli(command).split())
    for piece in (" ".join(piece.split()) for piece in shown.split("...")):
        assert piece in printed, command
        printed = printed.partition(piece)[2] if piece else printed


def check_cpp(listings):
    """Each either compiles, or quotes the source."""
    sources = "".join("".join(x.read_text("utf-8").split()) for x in ROOT.glob("src/**/*.cc"))
    sources += "".join((ROOT / "tests/cpp/quantise_test.cc").read_text("utf-8").split())
    unit = '#include "graph/op.h"\n'
    for text in listings:
        if "namespace flambeau" in text:
            unit += text.replace("#pragma once", "")
        elif "<flambeau/flambeau.hpp>" in text:
            Path("users.cc").write_text(text)
            shell(f"c++ -std=c++17 -fsyntax-only -I{ROOT}/include users.cc")
        elif text.startswith("struct"):
            unit += f"namespace flambeau::example {{ {text} }}\n"
        else:
            assert "".join(re.sub("//.*", "", text).split()).strip(",").strip("{}") in sources
    commands = ROOT / "build/default/compile_commands.json"
    compiler = json.loads(commands.read_text())[0]["command"].split()[0]
    folders = ROOT / "src", ROOT / "include", commands.with_name("src") / "generated"
    command = [compiler, "-std=c++20", "-fsyntax-only", *(f"-I{x}" for x in folders), "-xc++", "-"]
    subprocess.run(command, input=unit, text=True, check=True)


def can_run(text):
    return all(is_here for mark, is_here in ELSEWHERE.items() if mark in text)


@pytest.mark.sweep
@pytest.mark.parametrize("page", list(filter(listings_of, PAGES)))
def test_the_listings_work(page, cli, monkeypatch):
    names, ports, cpp = prepare(page), [8000], []
    with contextlib.ExitStack() as stack:
        if "torchvision" in (ROOT / page).read_text("utf-8"):
            pytest.importorskip("torchvision")
            own = stack.enter_context(torch.library._scoped_library("torchvision", "FRAGMENT"))
            register = functools.partial(torch.library.register_fake, lib=own)
            monkeypatch.setattr(torch.library, "register_fake", register)
        for language, text in listings_of(page):
            if language == "sh" and can_run(text.replace("--target cuda", "")):
                for line in filter(can_run, text.splitlines()):
                    run_shell(line, stack, ports)
            elif language == "python":
                code = compile(text.replace(":8000", f":{ports[-1]}"), page, "exec")
                exec(code if can_run(text) else "", names)
            elif language == "console":
                check_console(text, cli)
            elif language == "cpp":
                cpp.append(text)
            elif language == "nginx" and can_run(text):
                Path("nginx.conf").write_text(
                    "pid pid; events {} http { access_log off;" + text + "}"
                )
                subprocess.run(["nginx", "-tp.", "-cnginx.conf", "-estderr"], check=True)
            elif language == "text" and text.startswith("symbol"):
                Path("model.ir").write_text(text)
                assert flambeau.compile("model.ir")(torch.ones(1, 2)) == 21
    if cpp:
        check_cpp(cpp)
