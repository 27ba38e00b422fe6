"""`inspect` and `verify`."""

import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import flambeau
import pytest
import torch
from support import Function, assert_same, export
from torch import nn, randn
from torch.nn import functional


def drawn(path):
    """The lines of text in the picture, and its number of arrows."""
    picture = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg", path]))
    edges = picture.findall(".//{*}g[@class='edge']")
    return [text.text for text in picture.findall(".//{*}text")], len(edges)


@pytest.mark.parametrize("name", ["m.flam", "m.pt2"])
def test_inspect_reports_signature_weights_and_memory(cli, layer, name):
    report = json.loads(cli(f"inspect {name} --json --shape x=1000,4 --graph m.dot"))
    (method,) = report["methods"]
    (size,) = method["sizes"]
    assert (size["least"], size["most"], report["precision"]) == (3, 4096, "highest")
    assert method["outputs"][0]["shape"] == f"[{size['name']}, 20]"
    assert 100 * 4 <= report["weights"]["bytes"] <= 200 * 4
    assert 1000 * 20 * 4 <= method["call"]["working_bytes"] <= 2000 * 20 * 4
    lines, arrows = drawn("m.dot")
    assert (sum("linear" in line for line in lines), arrows) == (1, 2)

    text = cli(f"inspect {name} --shape x=2,4")
    assert f"3 <= {size['name']} <= 4096" in text
    assert "refused  input 'x': expected axis 0 to have a size between 3 and 4096, got 2" in text
    assert "there is no input 'y'" in cli(f"inspect {name} --shape y=1", status=1)


def test_inspect_says_what_depends_on_data(cli):
    def choose(x, i):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x[i].nonzero().float(),))

    torch.export.save(export(choose, randn(9), torch.tensor([1, 2])), "m.pt2")
    text = cli("inspect m.pt2 --graph m.dot")
    assert "memory   at least" in text
    assert "index out of bounds" in text
    output = next(line for line in Path("m.dot").read_text().splitlines() if "output_0" in line)
    assert Path("m.dot").read_text().count(f"-> {output.split()[0]}\n") == 2


def test_inspect_lists_what_would_be_refused(cli):
    torch.export.save(
        export(lambda x: torch.special.airy_ai(torch.special.bessel_y0(x)), randn(3, 3)), "m.pt2"
    )
    report = json.loads(cli("inspect m.pt2 --json"))
    assert len(report["obstacles"]) == 2
    assert report["methods"][0]["inputs"][0]["shape"] == "[3, 3]"
    assert cli("inspect m.pt2").count("\nrefused ") == 2


def test_names_from_a_model_stay_text(cli):
    name = 'a"]; b -> c [x="\\N&lt;<i>{}%s\x1b[2J\'); */ 数'

    class Strange(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"数-%s&lt;{}<i>": nn.Linear(2, 3)})

        def forward(self, x):
            return {name: next(iter(self.parts.values()))(x[name])}

    module, x = Strange(), {name: randn(1, 2)}
    torch.export.save(torch.export.export(module, (x,)), "m.pt2")
    cli("compile m.pt2 -o m.flam")
    assert_same(flambeau.load("m.flam")(x)[name], module(x)[name])
    for listing in "--emit llvm", "--emit source --target cuda":
        assert "数" not in cli(f"compile m.pt2 {listing}")
    assert json.loads(cli("inspect m.flam --json"))["methods"][0]["outputs"][0]["name"] == name
    assert "\x1b" not in cli("inspect m.flam --graph m.dot")
    lines, arrows = drawn("m.dot")
    assert (name.replace("\x1b", " ") in lines, arrows) == (True, 2)
    cli("profile m.flam --seconds 0 --trace trace.json")
    (event,) = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert event["args"]["origin"].startswith("parts.数-%s&lt;{}<i>")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        hidden = functional.silu(self.up(x.mul_(2)))
        peak, _ = self.down(hidden).max(0)
        return x + self.seen.add_(peak)


def blocks():
    return nn.Sequential(nn.Tanh(), Block(), Block()).eval()


def test_verify_finds_nothing_in_a_right_build(cli):
    module, x = blocks(), randn(5, 8)
    assert flambeau.verify(module, (x,)) is None
    assert not module[1].seen.any()
    program = export(module, x, dynamic=True)
    assert flambeau.verify(program, (randn(9, 8),), precision="medium") is None
    torch.export.save(program, "m.pt2")
    assert "Every value agrees" in cli("verify m.pt2 --shape args_0=40,8")


def test_verify_names_the_first_value_of_a_wrong_converter():
    found = flambeau.verify(blocks(), (randn(5, 8),), operators={"aten::silu": lambda x: x * 0.5})
    assert (found.name, found.module, found.fault) == ("silu", "1", "converter")
    assert found.source == "hidden = functional.silu(self.up(x.mul_(2)))"
    assert str(found).startswith(f"{found.location}: the first value that differs is silu")
    assert found.location.startswith("test_diagnosis.py:")


def test_the_command_names_the_first_value_beyond_its_tolerance(cli):
    torch.export.save(export(nn.Sequential(nn.ReLU(), nn.Linear(300, 40)), randn(9, 300)), "m.pt2")
    message = cli("verify m.pt2 --target opencl --precision medium --tolerance 1e-5", status=1)
    assert "of aten.linear.default (in function.1)" in message


def test_sizes_go_by_the_users_names_and_an_example_is_no_limit(cli):
    sizes = {0: torch.export.Dim("batch", max=64)}, {0: torch.export.Dim("picks")}
    example = torch.randn(37, 4), torch.tensor([1, 2])
    program = torch.export.export(Function(lambda x, i: x[i]), example, dynamic_shapes=(sizes,))
    torch.export.save(program, "m.pt2")
    model = flambeau.compile(program)
    model.save("m.flam")
    for file, name in ("m.flam", "batch"), ("m.pt2", "args_0_dim0"):
        (method,) = json.loads(cli(f"inspect {file} --json"))["methods"]
        assert method["inputs"][0]["shape"] == f"[{name}, 4]"
        (check,) = method["call"]["checks"]
        assert f"{name} - 1" in check
        assert "36" not in check
    with pytest.raises(flambeau.InputError, match=r"as in \[batch, 4\]"):
        model(torch.randn(4), example[1])
