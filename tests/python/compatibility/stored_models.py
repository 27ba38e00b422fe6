"""The models in tests/artifacts, which stand for the files that users have stored.

The release that brings a format version writes them once, from tests/python, by
`python -m compatibility.stored_models FOLDER`. Never write one again, and never change a
model here.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import flambeau
import torch
import transformers
from flambeau.nn import spec
from support.language import byte_tokenizer
from torch import nn
from torch.export import Dim

HEADS, WIDTH, VOCABULARY = 2, 16, 11


def waves(*shape, phase=0):
    """Numbers that no library's generator has a say in."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (steps * steps + phase).sin().float().view(shape)


def filled(module):
    for phase, weight in enumerate(module.parameters()):
        weight.data = waves(*weight.shape, phase=phase) / weight[0].numel() ** 0.5
    return module.eval()


def convolutions():
    """One of each method: im2col, Winograd's, depthwise and pointwise."""
    return filled(
        nn.Sequential(
            *(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 3, 1, 1)),
            *(nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1), nn.MaxPool2d(2)),
        )
    )


def layers():
    return filled(nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 20)))


class Control(nn.Module):
    """A check on data, a size that depends on data, a branch and a loop."""

    def forward(self, x, ids):
        y = torch.cond(x.sum() > 0, lambda a: a * 2, lambda a: -a, (x[ids],))
        _, y = torch.while_loop(lambda i, a: i > 0, lambda i, a: (i - 1, a + 1), (ids.max(), y))
        return y[y > 2]


class Ranked(nn.Module):
    """For version 2: an input with its channels last, and the runtime's sort."""

    def forward(self, x):
        return x.flatten(1).topk(3)


class Noisy(nn.Module):
    """For version 2: ports of further dtypes, a random draw, and the later special functions."""

    def forward(self, z, counts):
        special = torch.special.erfcx(z.real), torch.special.zeta(z.abs() + 2, 1)
        return torch.fft.fft(z), counts.flip(0), *special, torch.randint(2**32, z.shape)


def noisy_inputs():
    return torch.complex(waves(6), waves(6, phase=1)), torch.tensor([1, 60000]).to(torch.uint16)


def decoder_weights():
    return waves(VOCABULARY, HEADS * WIDTH), waves(3 * HEADS * WIDTH, HEADS * WIDTH, phase=1) / 4


class Decoder(flambeau.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = flambeau.nn.Embedding(VOCABULARY, HEADS * WIDTH)
        self.projection = flambeau.nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH, bias=False)

    def forward(self, cache, sequences, counts, ids):
        step = flambeau.nn.CacheStep(cache, sequences, counts, ids.shape[0])
        x = self.projection(self.embedding(ids)).reshape([ids.shape[0], 3, HEADS, WIDTH])
        return step.attention(0, x[:, 0], x[:, 1], x[:, 2])


def language_models():
    """For version 2: settings for generating, assets, and cross-attention."""
    tokens = {"vocab_size": 257, "eos_token_id": None, "pad_token_id": 0}
    llama = transformers.LlamaConfig(
        **tokens, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
    )
    t5 = transformers.T5Config(
        **tokens, d_model=16, d_kv=16, d_ff=16, num_layers=1, num_heads=1, decoder_start_token_id=0
    )
    return {
        "language": filled(transformers.LlamaForCausalLM(llama)),
        "translator": filled(transformers.T5ForConditionalGeneration(t5)),
    }


def grouped_layers():
    """For version 3: a sliding layer and a full one, each in a cache group of its own."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 2}
    config = transformers.Gemma3TextConfig(
        **sizes,
        **{"vocab_size": 257, "eos_token_id": None, "num_attention_heads": 1},
        num_key_value_heads=1,
        sliding_window=9,
        layer_types=["sliding_attention", "full_attention"],
    )
    return filled(transformers.Gemma3ForCausalLM(config))


def write_language_models(folder, models):
    for name, model in models.items():
        with tempfile.TemporaryDirectory() as checkpoint:
            model.save_pretrained(checkpoint)
            byte_tokenizer().save_pretrained(checkpoint)
            flambeau.llm.compile(checkpoint, target="x86-64-v3").save(folder / f"{name}.flam")


def write_all(folder):
    write_language_models(folder, {**language_models(), "groups": grouped_layers()})

    def export(module, *example):
        return torch.export.export(module, example, dynamic_shapes=[{0: Dim.AUTO}] * len(example))

    def write(name, program, target="x86-64-v3", **options):
        flambeau.compile(program, target=target, **options).save(folder / f"{name}.flam")

    write("convolutions", export(convolutions(), waves(2, 3, 33, 33)))
    write("control", export(Control(), waves(5), torch.tensor([1, 2, 3])))
    write("state", Path(__file__).parents[2] / "artifacts" / "state.ir")
    write("ranked", export(Ranked(), waves(2, 5, 4, 3).movedim(3, 1)))
    write("noisy", export(Noisy(), *noisy_inputs()))
    program = export(layers(), waves(2, 64))
    write("int8", program, quantize="int8")
    write("int4", program, quantize="int4")
    write("opencl", program, target="opencl")

    decoder, vector = Decoder(), spec.Tensor(["s"], "int64")
    names = "embedding.weight", "projection.weight"
    decoder.load_state_dict({n: w.numpy() for n, w in zip(names, decoder_weights(), strict=True)})
    specs = {
        "cache": spec.Object(flambeau.nn.PagedCache),
        "sequences": vector,
        "counts": vector,
        "ids": spec.Tensor(["t"], "int64"),
    }
    paged = flambeau.nn.compile(decoder, {"forward": specs}, target="x86-64-v3")
    paged.save(folder / "decoder.flam")

    with tempfile.NamedTemporaryFile(suffix=".pt2") as archive:
        torch.export.save(program, archive.name)
        options = "--target", "x86-64-v3", "--shape", "input=300,64", "--seconds", "3"
        command = "flambeau", "tune", archive.name, "-o", folder / "layers.tuning"
        subprocess.run([*command, *options], check=True)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
