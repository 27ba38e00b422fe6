"""Cases of single operators that ONNX's node tests leave out."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_graphs import agree, parsed, randn, session


def test_a_large_integer_exponent_stays_odd():
    x, n = np.float32([-1]), np.int64([2**24 + 1])
    agree(parsed("f (float[1] x, int64[1] n) => (float[1] y) { y = Pow(x, n) }"), {"x": x, "n": n})
    agree(parsed("f (float[1] x) => (float[1] y) { y = Pow(x, n) }", n=n), {"x": x})


def test_the_mean_of_no_rows_is_zero():
    model = parsed("f (float[n, 3] x) => (float[1, 3] y) { y = ReduceMean(x, axes) }", axes=[0])
    agree(model, {"x": randn(0, 3)}, {"x": randn(2, 3)})


def test_a_quantised_softmax_takes_the_last_axis():
    text = """f (uint8[1, 2, 2] x) => (uint8[1, 2, 2] y) {
      y = com.microsoft.QLinearSoftmax<opset = 11>(x, scale, zero, step, zero) }"""
    model = parsed(text, scale=np.float32(0.1), zero=np.uint8(0), step=np.float32(1 / 256))
    agree(model, {"x": np.uint8([[[1, 20], [3, 4]]])})


def test_unidirectional_attention_with_more_keys_than_queries():
    text = """f (float[1, n, 2] q, float[1, m, 2] k) => (float[1, n, 2] y) {
      y = com.microsoft.MultiHeadAttention<num_heads = 1, unidirectional = 1>(q, k, k) }"""
    agree(parsed(text), *({"q": randn(1, n, 2), "k": randn(1, 3, 2)} for n in (1, 2, 3)))


@pytest.mark.parametrize("size", ["1", "k"])
def test_a_mask_of_one_column_hides_the_other_keys(size):
    text = f"""f (float[1, 1, 2, 2] q, float[1, 1, 3, 2] k, float[2, {size}] mask) => (float y) {{
      y = Attention(q, k, k, mask) }}"""
    model = parsed(text, opset=24)
    feed = {"q": randn(1, 1, 2, 2), "k": randn(1, 1, 3, 2), "mask": randn(2, 1)}
    expected = ReferenceEvaluator(model).run(None, feed)[0]
    np.testing.assert_allclose(session(model).run(None, feed)[0], expected, 1e-6)
