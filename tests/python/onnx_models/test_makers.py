"""Files from PyTorch's exporter, and from ONNX Runtime's optimiser and quantiser."""

import warnings
from collections import Counter

import flambeau
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnxruntime import quantization
from support.onnx_graphs import agree, parsed, randn, session
from torch import nn


@pytest.fixture(autouse=True)
def _in_own_folder(cli):
    pass


def exported(module, feeds, opset):
    sizes = {
        name: {0: "batch"} | ({1: "length"} if x.ndim == 2 else {}) for name, x in feeds.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            *(module.eval(), tuple(map(torch.tensor, feeds.values())), "m.onnx"),
            **{"dynamo": False, "opset_version": opset},
            **{"input_names": list(feeds), "dynamic_axes": sizes},
        )
    return "m.onnx"


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


class Encoder(nn.Module):
    """A BERT layer as it was written when most published files were exported."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 64), nn.Embedding(40, 64)
        self.query, self.key, self.value, self.out = (nn.Linear(64, 64) for _ in range(4))
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(3))
        for norm in self.norms:
            nn.init.normal_(norm.weight, 1, 0.1), nn.init.normal_(norm.bias, 0, 0.1)

    def forward(self, ids, mask):
        def heads(x):
            return x.view(*x.shape[:2], 4, 16).permute(0, 2, 1, 3)

        x = self.norms[0](self.words(ids) + self.places(torch.arange(ids.shape[1])[None]))
        scores = heads(self.query(x)) @ heads(self.key(x)).transpose(-1, -2) / 4
        shares = (scores + (1.0 - mask[:, None, None, :].float()) * -10000.0).softmax(-1)
        mixed = (shares @ heads(self.value(x))).permute(0, 2, 1, 3)
        x = self.norms[1](self.out(mixed.reshape(*mixed.shape[:2], 64)) + x)
        return self.norms[2](self.down(nn.functional.gelu(self.up(x))) + x)


def text(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return {"ids": ids, "mask": (np.arange(length) <= np.arange(batch)[:, None] + 4).astype(int)}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 1, groups=16)
        self.gate, self.head = nn.Conv2d(16, 16, 1), nn.Linear(32, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.first(x).relu(), 2)
        y = nn.functional.leaky_relu(self.second(x)) * self.gate(x).sigmoid() + x
        both = nn.functional.avg_pool2d(torch.cat([x, y], 1), 2)
        return self.head(nn.functional.adaptive_avg_pool2d(both, 1).flatten(1)).softmax(1)


def test_norms_and_attention_in_pieces_are_found_again(cli):
    path = exported(Encoder(), text(2, 9), opset=11)
    assert "LayerNormalization" not in operators(path)
    agree(path, text(1, 1), text(3, 33))
    listing = cli("compile m.onnx --emit graph")
    assert listing.count(" = layer_norm(") == 3
    assert listing.count(" = attention(") == 1
    assert not [x for x in listing.split("fused(") if "erf(" in x and "contraction(" not in x]


@pytest.mark.parametrize(
    ("channels", "middle", "is_found"),
    [(6, [0, 3, -1], True), (4, [0, 3, -1], False), (6, [-1, 3, 6], False)],
)
def test_a_group_norm_in_pieces_is_found_again(cli, channels, middle, is_found):
    text = f"""f (float[n, {channels}, h, 3] x) => (float[n, {channels}, h, 3] y) {{
      grouped = Reshape(x, middle)
      normal = InstanceNormalization(grouped, scale, shift)
      shape = Shape(x)
      y = Reshape(normal, shape) }}"""
    model = parsed(text, middle=np.int64(middle), scale=randn(3), shift=randn(3))
    onnx.save(model, "m.onnx")
    agree("m.onnx", {"x": randn(1, channels, 1, 3)}, {"x": randn(2, channels, 30, 3)})
    assert ("axes = [2, 3]" in cli("compile m.onnx --emit imported")) == is_found


def test_a_norm_whose_pieces_differ_is_left_alone():
    text = """f (float[3, 3] x) => (float[3, 3] y) {
      m = ReduceMean<axes = [0]>(x)
      d = Sub(x, m)
      squares = Mul(d, d)
      v = ReduceMean<axes = [1]>(squares)
      e = Add(v, epsilon)
      s = Sqrt(e)
      y = Div(d, s)
    }"""
    agree(parsed(text, 13, epsilon=np.float32(0.1)), {"x": randn(3, 3)})


def test_a_transformers_model():
    class Hidden(transformers.DistilBertModel):
        def forward(self, ids, mask):
            return super().forward(input_ids=ids, attention_mask=mask).last_hidden_state

    sizes = {"dim": 32, "hidden_dim": 64, "n_heads": 2, "n_layers": 1, "vocab_size": 50}
    model = Hidden(transformers.DistilBertConfig(**sizes))
    agree(exported(model, text(2, 9), opset=17), text(1, 4), text(3, 20))


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession(path, options)
    return "optimised.onnx"


def test_what_onnx_runtime_has_optimised():
    agree(optimised(exported(Encoder(), text(2, 9), opset=12)), text(2, 13))
    assert operators("optimised.onnx").keys() >= {"BiasGelu", "LayerNormalization"}
    agree(
        optimised(exported(Detector(), {"x": randn(1, 3, 32, 32)}, 13)), {"x": randn(2, 3, 32, 32)}
    )
    assert "FusedConv" in operators("optimised.onnx")


MASKS = {
    "lengths": np.int32([5, 2]),
    "ends and starts": np.int32([5, 4, 0, 1]),
    "keys": np.int32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]]),
    "scores": np.int32(randn(2, 5, 5) > -1) | np.eye(5, dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_fused_attention(mask):
    attributes = f"num_heads = 2, unidirectional = {int(mask == 'keys')}"
    text = f"""f (float[2, 5, 8] x) => (float[] y, float[] z) {{
      y = com.microsoft.Attention<{attributes}, qkv_hidden_sizes = [8, 8, 12]>
          (x, w, b, mask, , extra)
      z = com.microsoft.MultiHeadAttention<{attributes}, scale = 0.3>(x, x, y, b, keys)
    }}"""
    weights = {"w": randn(8, 28), "b": randn(28), "extra": randn(1, 2, 5, 5)}
    agree(parsed(text, **weights, mask=MASKS[mask], keys=MASKS["keys"]), {"x": randn(2, 5, 8)})


def test_the_other_fused_layers_of_an_encoder():
    text = """f (int32[b, n] ids, int32[b, n] mask) => (float[] y, int32[] lengths, float[] sum) {
      x, lengths = com.microsoft.EmbedLayerNormalization
          (ids, mask, words, places, kinds, g, s, mask)
      a = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, w)
      c = com.microsoft.FastGelu(a, s)
      d = com.microsoft.Gelu(c)
      e = com.microsoft.QuickGelu(d)
      y, , , sum = com.microsoft.SkipLayerNormalization(e, x, g, s, g)
    }"""
    tables = {"words": randn(9, 8), "places": randn(6, 8), "kinds": randn(2, 8)}
    model = parsed(text, **tables, g=randn(8), s=randn(8)[::-1], w=randn(8, 8))
    agree(
        model, {"ids": np.int32([[1, 8, 0], [2, 2, 5]]), "mask": np.int32([[1, 1, 0], [1, 1, 1]])}
    )


@pytest.mark.parametrize("is_optimised", [False, True])
def test_dynamic_quantisation_keeps_its_integers(cli, is_optimised):
    quantization.quantize_dynamic(exported(Encoder(), text(2, 9), 13), "q.onnx", per_channel=True)
    path = optimised("q.onnx") if is_optimised else "q.onnx"
    agree(path, text(2, 12), tolerance=0.02)  # A last bit can move a rounding.
    assert cli(f"inspect {path}").count("int8, with its own scales") == 6


def test_a_dynamically_quantised_lstm_and_convolution():
    class Listener(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.lstm = (
                nn.Conv1d(4, 16, 3, padding=1),
                nn.LSTM(16, 16, bidirectional=True),
            )

        def forward(self, x):
            return self.lstm(self.conv(x).permute(2, 0, 1))[0]

    path = exported(Listener(), {"x": randn(1, 4, 9)}, 14)
    quantization.quantize_dynamic(path, "q.onnx", weight_type=quantization.QuantType.QUInt8)
    assert operators("q.onnx").keys() >= {"DynamicQuantizeLSTM", "ConvInteger"}
    agree("q.onnx", {"x": randn(1, 4, 9)}, tolerance=0.01)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
def test_static_quantisation(cli, form, activations):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": randn(4, 3, 32, 32)}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        *(exported(Detector(), {"x": randn(1, 3, 32, 32)}, 13), "q.onnx", Samples()),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=True,
        reduce_range=True,
    )
    agree("q.onnx", {"x": randn(2, 3, 32, 32)}, tolerance=0.04)  # One step of the output's grid.
    assert cli("inspect q.onnx").count("int8, with its own scales") >= 3


@pytest.mark.parametrize("has_zeros", [False, True])
def test_four_bit_weights_stay_four_bits(cli, has_zeros):
    random = np.random.default_rng(0)
    text = f"""f (float[n, 96] x) => (float[n, 32] y) {{
      y = com.microsoft.MatMulNBits<K = 96, N = 32, bits = 4, block_size = 32>
          (x, codes, scales{", zeros" * has_zeros})
    }}"""
    codes, zeros = (random.integers(0, 256, x, np.uint8) for x in [(32, 3, 16), (64,)])
    onnx.save(parsed(text, codes=codes, scales=randn(96), zeros=zeros), "q.onnx")
    agree("q.onnx", {"x": randn(1, 96)}, {"x": randn(7, 96)})
    assert "int4, with its own scales" in cli("inspect q.onnx")


def test_four_bit_tensors():
    text = """f (float[2, 4] x, int64[2] i) => (float[2, 4] y, float[2, 16] rows) {
      q = QuantizeLinear(x, scale, zero)
      y = DequantizeLinear(q, scale, zero)
      rows = com.microsoft.GatherBlockQuantized<block_size = 16>(table, i, scales)
    }"""
    model = parsed(text, 21, scale=np.float32(0.1), scales=randn(3, 1))
    for name, shape, values in ("zero", [], [-3]), ("table", [3, 16], [*range(-8, 8)] * 3):
        model.graph.initializer.append(
            onnx.helper.make_tensor(name, onnx.TensorProto.INT4, shape, values)
        )
    agree(model, {"x": randn(2, 4), "i": np.array([2, -3])})


def test_a_constant_input_is_quantised_without_dividing_by_zero():
    text = "f (float[n] x) => (uint8[n] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }"
    agree(parsed(text), *({"x": np.full(3, value, np.float32)} for value in (0, 2, -2)))


def test_noise_has_its_distribution():
    text = """f (float[n] x) => (float[n] a, float[n] b) {
      a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
      b = RandomUniformLike<low = -1.0, high = 3.0, seed = 1.0>(x)
    }"""
    a, b = session(parsed(text)).run(None, {"x": randn(40000)})
    np.testing.assert_allclose([a.mean(), a.std(), b.mean(), b.max()], [3, 2, 1, 3], atol=0.1)


def test_every_option_applies(cli):
    path, feeds = exported(Encoder(), text(2, 9), opset=13), text(2, 20)
    expected = flambeau.compile(path, shapes={"ids": (2, 20)})(**feeds)
    for options in {"quantize": "int8", "keep": "up"}, {"max_error": 0.01, "samples": [feeds]}:
        actual = flambeau.compile(path, **options)(*feeds.values())
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    assert flambeau.verify(path, kwargs=feeds) is None
    assert "down" in flambeau.verify(path, tuple(feeds.values()), quantize="int4").layers
    np.savez("in.npz", **feeds)
    assert "agrees" in cli("verify m.onnx --inputs in.npz")
    cli("tune m.onnx -o m.tuning --seconds 0.1 --shape ids=1,8")
    cli("compile m.onnx -o m.flam --tuning m.tuning --shape ids=1,8")
    assert "node '/up/MatMul'" in cli("profile m.flam --seconds 0.01")
    assert "[batch, length]" in cli("inspect m.onnx --shape ids=1,8")
    assert "but the inputs are ids, mask" in cli("compile m.onnx -o m.flam --shape x=1", status=1)
