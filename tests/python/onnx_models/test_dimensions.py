"""Sizes that are named, computed as tensors, or read from data."""

import flambeau
import numpy as np
import onnx
import pytest
from support.onnx_graphs import agree, parsed, randn, session

HEADS = """
heads (float[batch, length, 8] x) => (float[batch, 2, length, 4] y) {
  sizes = Shape(x)
  small = Cast<to = 6>(sizes)
  wide = Cast<to = 7>(small)
  front = Slice(wide, zero, two)
  each = Div(eight, two)
  shape = Concat<axis = 0>(front, two, each)
  split = Reshape(x, shape)
  y = Transpose<perm = [0, 2, 1, 3]>(split)
}"""
NUMBERS = {"zero": [0], "two": [2], "eight": [8]}


def test_computed_shapes_need_no_kernel_and_serve_every_size(cli):
    model = parsed(HEADS, **NUMBERS)
    ours = agree(model, {"x": randn(1, 1, 8)}, {"x": randn(3, 70, 8)})
    assert len(ours._variants) == 1
    onnx.save(model, "m.onnx")
    listing = cli("compile m.onnx --emit graph")
    assert listing.count("fused(") == 1
    assert "item(" not in listing


def test_an_empty_input_gets_code_of_its_own():
    model = parsed("f (float[n, 3] x) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, a) }", a=[1])
    agree(model, {"x": randn(2, 3)}, {"x": randn(0, 3)}, {"x": randn(5, 3)})


@pytest.mark.parametrize("names", [("n", "n"), ("a", "b"), ("?", "?")])
def test_sizes_broadcast_whatever_they_are_called(names):
    model = parsed("f (float[n, 3] x, float[n, 3] y) => (float[n, 3] z) { z = Sub(x, y) }")
    for port, name in zip(model.graph.input, names, strict=True):
        port.type.tensor_type.shape.dim[0].dim_param = name
    pairs = (4, 4), (4, 1), (1, 5), (1, 1), (6, 1)
    ours = agree(model, *({"x": randn(a, 3), "y": 2 * randn(b, 3)} for a, b in pairs))
    with pytest.raises(flambeau.InputError, match="two sizes to match"):
        ours.run(None, {"x": randn(2, 3), "y": randn(3, 3)})


def test_an_input_of_no_declared_rank(tmp_path):
    model = parsed("f (float[] x) => (float[] y) { y = Softmax(x) }")
    agree(model, {"x": randn(3)}, {"x": randn(2, 5)}, {"x": randn(7)})
    onnx.save(model, path := tmp_path / "m.onnx")
    with pytest.raises(flambeau.UnsupportedError, match=r"'x' has no declared rank.*--shape"):
        flambeau.compile(path)
    assert flambeau.compile(path, shapes={"x": (2, 3)})(randn(4, 9)).shape == (4, 9)


def test_a_squeeze_with_no_axes_follows_the_sizes():
    model = parsed("f (float[a, 1, b] x) => (float[] y) { y = Squeeze(x) }")
    agree(model, {"x": randn(2, 1, 3)}, {"x": randn(1, 1, 3)}, {"x": randn(4, 1, 1)})


def test_sizes_that_depend_on_data():
    model = parsed(
        """f (float[n] x) => (float[m] kept, int64[m] steps, float[k] twice) {
          above = Greater(x, limit)
          places = NonZero(above)
          flat = Reshape(places, any)
          kept = Gather(x, flat)
          count = Size(kept)
          steps = Range(start, count, step)
          twice = Tile(kept, two)
        }""",
        **{"limit": np.float32(0), "any": [-1], "start": 0, "step": 1, "two": [2]},
    )
    agree(model, {"x": randn(40)}, {"x": -np.ones(3, np.float32)}, {"x": np.ones(1, np.float32)})


def test_a_shape_that_is_fed():
    model = parsed("f (float[2, 3, 4] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    x = randn(2, 3, 4)
    ours = agree(model, *({"x": x, "s": np.array(s)} for s in ([6, 4], [0, -1], [-1, 3])))
    with pytest.raises(flambeau.InputError):
        ours.run(None, {"x": x, "s": np.array([5, 5])})


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_their_ends(step):
    text = "f (float[n] x, int64[1] a, int64[1] b) => (float[m] y) { y = Slice(x, a, b, axis, s) }"
    ends = -(2**62), -9, -2, 0, 3, 9, 2**62
    feeds = ({"x": randn(6), "a": np.array([a]), "b": np.array([b])} for a in ends for b in ends)
    agree(parsed(text, axis=[0], s=[step]), *feeds)


@pytest.mark.parametrize("pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding_follows_the_size(pad):
    window = f'auto_pad = "{pad}", strides = [2, 3], kernel_shape = [3, 4]'
    text = f"""f (float[n, 2, h, w] x) => (float[] a, float[] b, float[] c) {{
      a = Conv<{window}>(x, filters)
      b = MaxPool<{window}>(x)
      c = AveragePool<{window}>(x)
    }}"""
    feeds = ({"x": randn(1, 2, h, w)} for h, w in [(7, 9), (8, 10), (3, 5)])
    assert len(agree(parsed(text, filters=randn(5, 2, 3, 4)), *feeds)._variants) == 1


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("mapping", ["half_pixel", "asymmetric", "align_corners"])
def test_resizing_by_a_fraction(mode, mapping):
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{mapping}"'
    text = f"f (float[1, 2, h, w] x) => (float[] y) {{ y = Resize<{attributes}>(x, , s) }}"
    model = parsed(text, s=np.float32([1, 1, 1.7, 0.6]))
    agree(model, {"x": randn(1, 2, 7, 11)}, {"x": randn(1, 2, 20, 5)})


def test_a_bad_index_is_an_error():
    text = "f (int64[n] i) => (float[n, 2] y) { y = Gather(table, i) }"
    ours = agree(parsed(text, table=randn(5, 2)), {"i": np.array([-5, 4])})
    with pytest.raises(flambeau.InputError, match="input 'i': index out of bounds"):
        ours.run(None, {"i": np.array([5])})


def test_a_negative_bin_has_pytorchs_phase_and_a_flat_signal_has_one_at_all():
    text = "f (float[1, 40, 1] x) => (float[1, 5, 11, 2] y) { y = STFT(x, hop, window) }"
    window = np.hanning(21)[:20].astype(np.float32)
    flat = np.full((1, 40, 1), -0.03, np.float32)
    (spectra,) = session(parsed(text, hop=5, window=window)).run(None, {"x": flat})
    assert (spectra[..., 0, 1] > 0).all()
    assert spectra.any(-1).all()
    np.testing.assert_allclose(spectra[0, :, 0], [[-0.3, 0]] * 5, atol=1e-7)


def test_a_grouped_convolution_whose_number_of_filters_is_dynamic():
    graph = """f (float[1, 4, n] x, float[filters, 2, taps] w) => (float[1, filters, m] y) {
        y = Conv<group = 2>(x, w) }"""
    agree(parsed(graph), {"x": randn(1, 4, 9), "w": randn(6, 2, 3)})


def test_a_computed_size_may_be_zero_or_minus_one():
    text = """f (float[n, m] x, float[k] u) => (float[?, ?] y) {
      k = Shape(u)
      rows = Sub(k, two)
      shape = Concat<axis = 0>(rows, two)
      y = Reshape(x, shape) }"""
    agree(parsed(text, two=[2]), *({"x": randn(3, 2), "u": randn(k)} for k in (5, 2, 1)))


def test_a_one_in_a_fed_shape_keeps_the_inputs_size():
    model = parsed("f (float[n, 1] x, int64[2] shape) => (float[?, ?] y) { y = Expand(x, shape) }")
    agree(model, *({"x": randn(n, 1), "shape": np.int64([m, 4])} for n in (3, 1) for m in (3, 1)))


def test_int32_arithmetic_on_a_size_wraps():
    text = """f (float[n] x) => (int64[1] y) {
      n = Shape(x)
      small = Cast<to = 6>(n)
      product = Mul(small, big)
      wide = Cast<to = 7>(product)
      y = Add(wide, wide) }"""
    agree(parsed(text, big=np.int32([2**30])), {"x": randn(3)})
