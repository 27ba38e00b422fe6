"""Models that cannot be compiled, and files that are damaged or hostile."""

import contextlib
import random
from pathlib import Path

import flambeau
import numpy as np
import onnx
import pytest
from flambeau import _compiler
from support.onnx_graphs import agree, parsed, randn, session

SEEDS = Path(__file__).parents[2] / "fuzz/seeds/onnx"


def test_one_error_lists_every_obstacle_with_its_node(cli):
    model = parsed("""f (float[2] x, bool c, string[1] s) => (float[2] y, string[1] t) {
      [first] a = local.Mystery(x)
      [second] b = Relu<slope = 1.0>(a)
      [third] d = local.Mystery(b)
      y = If(c) <then_branch = p () => (float[2] u) { [inner] u = ai.onnx.ml.Scaler(d) },
                 else_branch = q () => (float[2] v) { v = Neg(d) }>
      [words] t = StringNormalizer(s)
      [unused] z = local.Unneeded(x)
    }""")
    onnx.save(model, "m.onnx")
    message = cli("compile m.onnx -o m.flam", status=1)
    for part in (
        "6 obstacles",
        "input 's' has elements of type string",
        "nodes 'first', 'third': cannot compile local.Mystery",
        "node 'second': cannot compile Relu\n  its attribute 'slope' is not supported",
        "node 'inner': cannot compile ai.onnx.ml.Scaler\n  classical machine learning",
        "node 'words': cannot compile StringNormalizer\n  strings",
    ):
        assert part in message
    assert "unused" not in message
    assert "local.Mystery" in cli("inspect m.onnx")


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("y = Add(x, i)", 18, "inputs of one type, got float32 and int64"),
        ("y = ReduceSum(x, i)", 18, "depends on data"),
        ("y = Identity(i)", 18, "declared as float, but is computed as int64"),
        ("y = Add<broadcast = 1>(x, x)", 6, "attribute 'broadcast'"),
        ("y = PRelu(x, x)", 6, "no converter for opset 6"),
        ("y = Relu(x)", 99, "no converter for opset 99"),
        ("y = Relu(x, x)", 18, "its input 1 is not supported"),
        ("y = Cast<to = 8>(x)", 18, "string"),
        ("y = Softmax<axis = 1.0>(x)", 18, "'axis' to be an integer"),
        ("y = ConstantOfShape(huge)", 18, "too large"),
        ("y = Dropout(x, , yes)", 18, "for inference"),
    ],
)
def test_a_refusal_names_its_cause(text, opset, message):
    signature = "f (float[1] x, int64[1] i) => (float[] y)"
    with pytest.raises(flambeau.UnsupportedError, match=message):
        session(parsed(f"{signature} {{ {text} }}", opset, huge=[2**40, 2**40], yes=True))


def nested(depth):
    model = parsed("f (bool c) => (bool y) { y = Not(c) }")
    graph = model.graph
    for _ in range(depth):
        graph.node[0].op_type = "If"
        attribute = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH)
        graph = attribute.g
        graph.node.add(op_type="Not", input=["c"], output=["y"])
    return model


def calling(bodies):
    opsets = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    functions = (f"{opsets} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    return parsed("f (float[2] x) => (float[2] y) { y = local.F0(x) }" + "\n".join(functions))


def with_weight(**fields):
    model = parsed("f (float[2] x) => (float[2] y) { y = Add(x, w) }")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, **fields)
    return model


DOUBLING = [f"a = local.F{i + 1}(x) y = local.F{i + 1}(a)" for i in range(28)]
BAD = {
    "a cycle": parsed("f (float[2] x) => (float[2] y) { y = Add(x, a) a = Neg(y) }"),
    "defines 'y' twice": parsed("f (float[2] x) => (float[2] y) { y = Neg(x) y = Abs(x) }"),
    "uses 'z', which nothing defines": parsed("f (float[2] x) => (float[2] y) { y = Neg(z) }"),
    "32 levels": nested(40),
    "calls itself": calling(["y = local.F1(x)", "y = local.F0(x)"]),
    "with its functions inlined": calling([*DOUBLING, "y = Neg(x)"]),
    "'w': its shape .* too large": with_weight(dims=[2**40, 2**40, 0]),
    "'w': its shape .* negative": with_weight(dims=[-2], raw_data=bytes(8)),
    "'w': it has 4 bytes": with_weight(dims=[2], raw_data=bytes(4)),
    "input 'x'.*too large": parsed(
        f"f (float[{2**40}, {2**40}] x) => (float[] y) {{ y = Neg(x) }}"
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_a_malformed_model(message):
    with pytest.raises(flambeau.FormatError, match=message):
        session(BAD[message])


def test_other_files(tmp_path):
    whole = with_weight(dims=[2], float_data=[1, 2]).SerializeToString()
    agree(whole, {"x": randn(2)})
    for data, message in [
        *((whole[:size], "cut short") for size in (0, 1, 2, 20, len(whole) // 2)),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "damaged"),
        (b"\x14\0\0\0ORTM\0\0\0\0", r"\.ort format"),
    ]:
        (tmp_path / "m.onnx").write_bytes(data)
        with pytest.raises(flambeau.FormatError, match=f"m.onnx: .*{message}"):
            flambeau.compile(tmp_path / "m.onnx")


def external(folder, **entries):
    model = with_weight(dims=[2], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in entries.items():
        model.graph.initializer[0].external_data.add(key=key, value=value)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_data_stays_inside_the_folder(tmp_path):
    folder = tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    for path in tmp_path / "secret", folder / "sub/data":
        path.write_bytes(np.float32([0, 1, 2]).tobytes())
    (folder / "link").symlink_to(tmp_path / "secret")
    zeros = {"x": np.zeros(2, np.float32)}
    path = external(folder, location="./sub/data", offset="4")
    assert session(path).run(None, zeros)[0].tolist() == [1, 2]
    with pytest.raises(flambeau.FormatError, match="not its bytes"):
        session(path.read_bytes())
    for entries, message in [
        *(({"location": x}, "outside") for x in ("../secret", "sub/../../secret", "link")),
        ({"location": str(tmp_path / "secret")}, "outside"),
        *(({"location": x}, "missing") for x in ("none", "sub")),
        ({"location": "sub/data", "offset": "8"}, "past the end"),
        ({"location": "sub/data", "offset": str(2**64 - 4)}, "past the end"),
        ({"location": "sub/data", "offset": "-4"}, "its offset is '-4'"),
        ({"location": "sub/data", "length": "12"}, "needs 8"),
    ]:
        with pytest.raises(flambeau.FormatError, match=message):
            session(external(folder, **entries))


def test_a_download_cache_links_the_model_and_its_data(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    (blobs / "1f").write_bytes(np.float32([1, 2]).tobytes())
    (snapshot / "m.onnx").symlink_to(external(blobs, location="m.onnx_data"))
    (snapshot / "m.onnx_data").symlink_to(blobs / "1f")
    assert session(snapshot / "m.onnx").run(None, {"x": [0, 0]})[0].tolist() == [1, 2]


def test_changed_bytes_give_a_module_or_an_error():
    choose, accepted = random.Random(0), 0
    for seed in sorted(SEEDS.iterdir()):
        for _ in range(200):
            data = bytearray(seed.read_bytes())
            data[choose.randrange(len(data))] = choose.choice([0, 1, 2, 3, 7, 127, 255])
            with contextlib.suppress(flambeau.Error):
                accepted += bool(_compiler.OnnxModel.parse(bytes(data)).to_module({}))
    assert accepted > 50
