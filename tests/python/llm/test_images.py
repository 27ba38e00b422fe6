"""Models that take images: against transformers, in the engine, and with bad images."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import flambeau
import pytest
import torch
from flambeau.llm.serve import create_app
from PIL import Image
from starlette.testclient import TestClient
from support import GPU_TARGET, TARGET
from support.vision import CONFIGS, IMAGE, chat_about, data_url, noise, save_tiny_vision

EXACT = {"stop_tokens": [], "logprobs": 300}
WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, torchvision=None)
import flambeau.llm
print(flambeau.llm.load(sys.argv[1]).generate(json.loads(sys.argv[2]), 4, logprobs=0).tokens)
"""


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder, file = tmp_path_factory.mktemp("grid"), tmp_path_factory.mktemp("saved") / "m.flam"
    model, processor = save_tiny_vision(folder, "qwen3_vl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAMBEAU_CACHE", str(file.with_name("cache")))
        flambeau.llm.compile(folder).save(file)
    llm = flambeau.llm.load(file)
    return SimpleNamespace(folder=folder, file=file, model=model, processor=processor, llm=llm)


def assert_like_transformers(llm, model, processor, is_exact=True):
    chats = [
        chat_about(noise(50, 90), "What is this?"),
        chat_about(noise(50, 90, seed=1), "What is this?"),  # It has the same tokens.
        chat_about("Compare", noise(130, 16), noise(16, 32), "with", noise(70, 75)),
        chat_about("No image at all."),
    ]
    replies = llm.generate(chats, 5, prefill_chunk=13, **EXACT)
    for chat, reply in zip(chats, replies, strict=True):
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert llm.encode(chat) == inputs["input_ids"][0].tolist()
        made = model.generate(
            **inputs, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
        )
        ours = torch.tensor([sorted(each.likeliest) for each in reply.logprobs])[..., 1]
        torch.testing.assert_close(ours, torch.cat(made.logits).log_softmax(-1), rtol=0, atol=1e-3)
    if is_exact:
        assert replies == [llm.generate(chat, 5, cache_salt="alone", **EXACT) for chat in chats]
        assert replies == llm.generate(chats, 5, **EXACT)  # From the cached prefixes.


@pytest.mark.sweep
@pytest.mark.parametrize("family", sorted(CONFIGS.keys() - {"qwen3_vl"}))
def test_a_family_gives_transformers_logits(family, tmp_path):
    model, processor = save_tiny_vision(tmp_path, family)
    llm = flambeau.llm.compile(tmp_path, target=TARGET)
    assert_like_transformers(llm, model, processor, is_exact=TARGET != GPU_TARGET)


def test_features_may_also_join_later_layers(grid):
    assert_like_transformers(grid.llm, grid.model, grid.processor)


def test_only_the_same_image_shares_a_prefix(grid):
    llm, image = flambeau.llm.load(grid.file), noise(90, 90)
    for each, reused in (image, 0), (noise(90, 90, seed=1), 0), (data_url(image), 48):
        llm.generate(chat_about(each, "Well?"), 2)
        assert llm.statistics()["reused_tokens"] == reused


def test_an_image_is_read_as_people_save_it(grid):
    image, turn = noise(48, 80), Image.Exif()
    turn[0x0112] = 6  # A camera that was held upright.
    forms = image, image.convert("RGBA"), data_url(image.rotate(90, expand=True), exif=turn)
    replies = grid.llm.generate([chat_about(x) for x in forms], 3, **EXACT)
    assert replies[0] == replies[1] == replies[2]


def test_a_message_may_be_plain_text(grid):
    assert grid.llm.encode([{"role": "user", "content": "Hi"}]) == grid.llm.encode(chat_about("Hi"))


def test_a_typed_placeholder_stays_text(grid):
    with_text, without = (grid.llm.encode(chat_about(noise(32, 32), x)) for x in ("<image>", ""))
    assert with_text.count(IMAGE) == without.count(IMAGE) == 4


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("http://127.0.0.1:1/cat.png", "fetches nothing"),
        ("data:image/png;base64,AAAA", "none of JPEG"),
        (data_url(noise(40, 40))[:300], "cannot be decoded"),
        (Image.new("1", (8000, 8000)), "not 8000 x 8000"),
        (Image.new("L", (1, 900)), "cannot take an image"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_named(grid, image, message):
    with pytest.raises(flambeau.InputError, match=message):
        grid.llm.generate(chat_about(image))


def test_a_saved_file_takes_images_without_torch(grid):
    chat = chat_about(data_url(noise(48, 64)), "Well?")  # It needs no resizing.
    command = [sys.executable, "-c", WITHOUT_TORCH, grid.file, json.dumps(chat)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.strip() == str(grid.llm.generate(chat, 4, logprobs=0).tokens), done.stderr


def test_the_server_takes_data_urls_of_a_limited_size(grid):
    def ask(client, url):
        body = {"messages": chat_about(url, "Well?"), "max_tokens": 4, "temperature": 0}
        return client.post("/v1/chat/completions", json=body)

    with TestClient(
        create_app(grid.llm, "grid", max_image_pixels=3000), base_url="http://127.0.0.1"
    ) as client:
        answer = ask(client, url := data_url(noise(40, 70))).json()["choices"][0]["message"]
        assert answer["content"] == grid.llm.generate(chat_about(url, "Well?"), 4)
        for url in data_url(noise(50, 70)), "http://127.0.0.1:1/cat.png":
            assert ask(client, url).status_code == 400


def test_four_bits_leave_the_tower_alone(grid, cli):
    llm = flambeau.llm.compile(grid.folder, "w4a8", calibration=["Some text."])
    llm.save("four.flam")
    assert len(llm.generate(chat_about(noise(40, 40)), 3, **EXACT).tokens) == 3
    notes = [x for x in cli("inspect four.flam --json").split("}") if "visual.blocks.0.mlp" in x]
    assert notes
    assert all("keep" in note for note in notes)


def test_a_model_whose_processor_is_broken_still_takes_text(grid, tmp_path):
    folder = shutil.copytree(grid.folder, tmp_path / "m")
    (folder / "processor_config.json").write_text("{")
    llm = flambeau.llm.compile(folder)
    assert llm.generate([5, 6, 7], 9) == grid.llm.generate([5, 6, 7], 9)
    with pytest.raises(flambeau.InputError, match="only text is read: cannot read the processor"):
        llm.generate(chat_about(noise(40, 40)))
