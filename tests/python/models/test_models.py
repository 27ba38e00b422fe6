"""Whole models. The pretrained ones are slow: run them with `scripts/test -m slow`."""

import flambeau
import pytest
import timm
import torch
import transformers as T
from support import TARGET
from torch.export import Dim


class Main(torch.nn.Module):
    """Passes inputs by name to a transformers model, and keeps its main output."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args):
        return self.model(**dict(zip(self.names, args, strict=True)))[0]


def tokens(batch, length):
    return torch.randint(5, 99, (batch, length))


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": tokens(batch, length), "attention_mask": mask}


def translation(batch, length):
    return {**text(batch, length), "decoder_input_ids": tokens(batch, length // 2 + 2)}


def image(batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side + side % 7)}


def speech(batch, length):
    return {
        "input_features": torch.randn(batch, 80, 3000),
        "decoder_input_ids": tokens(batch, length),
    }


def sound(batch, length):
    return {"input_values": torch.randn(batch, length)}


def check_model(cli, model, make, sizes):
    """Compiles the plain export once, on the command line, and runs it at each size."""
    calls = [make(*size) for size in sizes]
    module = (Main(model, list(calls[0])) if isinstance(model, T.PreTrainedModel) else model).eval()
    shapes = tuple(
        [
            Dim.STATIC if len(set(axis)) == 1 else Dim.AUTO
            for axis in zip(*(c[name].shape for c in calls), strict=True)
        ]
        for name in calls[0]
    )
    example = tuple(calls[0].values())
    shapes = (shapes,) if isinstance(module, Main) else shapes
    torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), "m.pt2")
    cli(f"compile m.pt2 -o m.flam --target {TARGET}")
    compiled = flambeau.load("m.flam")
    for call in calls:
        expected = module(*call.values())
        tolerance = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(compiled(*call.values()), expected, rtol=0, atol=tolerance)


SMALL = {
    "vocab_size": 99,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "use_cache": False,
}
TEXT_SIZES = [(2, 9), (1, 1), (3, 150)]
IMAGE_SIZES = [(2, 224), (1, 224), (3, 224)]


@pytest.mark.parametrize(
    "config",
    [
        T.BertConfig(intermediate_size=70, **SMALL),
        T.GPT2Config(**SMALL),
        T.LlamaConfig(intermediate_size=70, num_key_value_heads=2, **SMALL),
    ],
    ids=lambda config: config.model_type,
)
def test_small_transformers(cli, config):
    check_model(cli, T.AutoModel.from_config(config), text, TEXT_SIZES)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_small_convolutional_networks(cli, name):
    check_model(cli, timm.create_model(name), image, [(2, 64), (1, 64)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50.a1_in1k", "resnet18.a1_in1k"])
def test_pretrained_resnets(cli, name):
    check_model(cli, timm.create_model(f"hf_hub:timm/{name}", pretrained=True), image, IMAGE_SIZES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "loader", "make", "sizes"),
    [
        ("google-bert/bert-base-uncased", T.AutoModel, text, TEXT_SIZES),
        ("FacebookAI/roberta-base", T.AutoModel, text, TEXT_SIZES),
        ("sentence-transformers/all-MiniLM-L6-v2", T.AutoModel, text, TEXT_SIZES),
        ("openai-community/gpt2", T.AutoModelForCausalLM, text, TEXT_SIZES),
        ("distilbert/distilgpt2", T.AutoModelForCausalLM, text, TEXT_SIZES),
        ("google/flan-t5-small", T.AutoModelForSeq2SeqLM, translation, [(2, 9), (3, 40)]),
        ("google/vit-base-patch16-224", T.AutoModelForImageClassification, image, IMAGE_SIZES),
        ("facebook/detr-resnet-50", T.AutoModelForObjectDetection, image, [(2, 256), (3, 320)]),
        ("openai/whisper-tiny", T.AutoModelForSpeechSeq2Seq, speech, [(2, 5), (1, 12)]),
        ("facebook/wav2vec2-base-960h", T.AutoModelForCTC, sound, [(2, 16000), (1, 23456)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pretrained_transformers(cli, name, loader, make, sizes):
    model = loader.from_pretrained(name)
    model.config.use_cache = False
    check_model(cli, model, make, sizes)
