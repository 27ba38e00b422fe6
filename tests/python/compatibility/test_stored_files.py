"""The files of each released format version still open, whole."""

import json
from pathlib import Path

import flambeau
import numpy as np
import pytest
import stored_models
import torch
import torch.nn.functional as F
from stored_models import HEADS, WIDTH, waves
from support import assert_same
from support.language import byte_tokenizer, greedy

ARTIFACTS = Path(__file__).parents[2] / "artifacts"


@pytest.fixture(params=["version-1", "version-2"])
def folder(request):
    return ARTIFACTS / request.param


def test_an_order_of_axes_and_a_sort():
    model, x = (
        flambeau.load(ARTIFACTS / "version-2" / "ranked.flam"),
        waves(4, 5, 4, 3).movedim(3, 1),
    )
    assert_same([model(x), model(x.contiguous())], [stored_models.Ranked()(x)] * 2)


def test_further_dtypes_and_a_draw():
    session = flambeau.load(ARTIFACTS / "version-2" / "noisy.flam").session(seed=0)
    *results, drawn = session(*stored_models.noisy_inputs())
    assert_same(results, stored_models.Noisy()(*stored_models.noisy_inputs())[:-1])
    assert drawn[0] == 0x6627E8D5  # Philox's first word.


def test_language_models():
    for name, model in stored_models.language_models().items():
        llm = flambeau.llm.load(ARTIFACTS / "version-2" / f"{name}.flam")
        ids = llm.encode([{"role": "user", "content": "hi"}])
        assert ids == byte_tokenizer().encode("<user>hi<assistant>")
        assert llm.generate(ids, 20) == greedy(model, ids, 20)


def test_a_cache_of_groups():
    llm, ids = flambeau.llm.load(ARTIFACTS / "version-3" / "groups.flam"), list(range(3, 40))
    assert llm.generate(ids, 20) == greedy(stored_models.grouped_layers(), ids, 20)


def test_state_and_a_check_on_sizes(folder):
    model, x = flambeau.load(folder / "state.flam"), torch.arange(8.0).view(2, 4)
    assert_same([model(x), model(x)], [x.sin() + 1, x.sin() + 2])
    with pytest.raises(flambeau.InputError, match="between 0 and 9, got 10"):
        model(torch.zeros(10, 4))


def test_convolutions(folder):
    model, x = flambeau.load(folder / "convolutions.flam", threads=3), waves(3, 3, 33, 33)
    assert any("winograd" in name for name in model._native.kernels)
    assert_same(model(x), stored_models.convolutions()(x))


@pytest.mark.parametrize(("name", "error"), [("int8", 0.01), ("int4", 0.15), ("opencl", 1e-5)])
def test_layers(folder, name, error):
    x = waves(9, 64)
    y, expected = flambeau.load(folder / f"{name}.flam")(x), stored_models.layers()(x)
    assert (y - expected).norm() <= error * expected.norm()


def test_control_flow_and_a_check_on_data(folder):
    model = flambeau.load(folder / "control.flam")
    for x, ids in [(waves(5), [4, 1]), (-waves(5), [4, 1]), (waves(9), [2, 0, 3])]:
        assert_same(model(x, torch.tensor(ids)), stored_models.Control()(x, torch.tensor(ids)))
    with pytest.raises(flambeau.InputError, match=r"out of bounds.*got 7"):
        model(waves(5), torch.tensor([1, 7]))


def test_a_paged_decoder(folder):
    model, ids = flambeau.load(folder / "decoder.flam"), np.arange(40) * 7 % 11
    cache = flambeau.nn.PagedCache(1, HEADS, WIDTH, 4)
    sequence = np.array([cache.add()])
    steps = [model(cache, sequence, np.array([len(part)]), part) for part in np.split(ids, [39])]
    table, projection = stored_models.decoder_weights()
    q, k, v = F.linear(table[ids], projection).view(40, 3, HEADS, WIDTH).permute(1, 2, 0, 3)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1)
    assert_same(torch.from_numpy(np.concatenate(steps)), expected)


def test_each_artifact_can_be_inspected(folder, cli):
    for path in folder.glob("*.flam"):
        for method in json.loads(cli(f"inspect {path} --json --verify --graph m.dot"))["methods"]:
            assert method["call"]["working_bytes"] > 0


def test_tuning_records_still_find_their_kernels(folder, cli):
    shapes = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(stored_models.layers(), (waves(2, 64),), dynamic_shapes=shapes)
    torch.export.save(program, "m.pt2")
    for path in folder.glob("*.tuning"):
        cli(f"compile m.pt2 -o m.flam --tuning {path}")
    records = json.loads((folder / "layers.tuning").read_text())
    listing = "compile m.pt2 --target x86-64-v3 --emit loops"
    for record in records["records"]:
        changed = records | {"records": [record | {"settings": {"rows": 54}}]}
        Path("m.tuning").write_text(json.dumps(changed))
        assert cli(f"{listing} --tuning m.tuning") != cli(listing)
