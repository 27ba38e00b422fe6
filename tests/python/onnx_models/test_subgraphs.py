"""Branches, loops, sequences and functions."""

import flambeau
import numpy as np
import onnx
import pytest
from support.onnx_graphs import agree, parsed, randn, session


def test_a_branch_on_data_may_give_other_sizes():
    model = parsed("""f (float[n] x, bool c) => (float[m] y) {
      y = If(c) <then_branch = a () => (float[] p) { p = Concat<axis = 0>(x, x) },
                 else_branch = b () => (float[] q) { q = Neg(x) }>
    }""")
    agree(model, *({"x": randn(3), "c": np.array(c)} for c in (True, False)))


def test_a_branch_on_a_size_may_give_another_rank():
    text = """f (float[2, n] x) => (float[] y) {
      n = Shape<start = 1>(x)
      c = Equal(n, one)
      y = If(c) <then_branch = a () => (float[] p) { p = Squeeze(x, one) },
                 else_branch = b () => (float[] q) { q = Identity(x) }>
    }"""
    agree(parsed(text, one=[1]), {"x": randn(2, 1)}, {"x": randn(2, 5)}, {"x": randn(2, 1)})


GROWING = """f (float[3] x, int64 most, bool go) => (float[3] y, float[3, 3] same, float[] all) {
  y, same, all = Loop(most, go, x, w) <body = g (int64 i, bool c, float[3] v, float[3, 3] m)
      => (bool again, float[3] next, float[3, 3] passed, float[3] row) {
    next = MatMul(v, m)
    passed = Identity(m)
    row = Sin(next)
    size = ReduceL1<keepdims = 0>(next)
    again = Less(size, limit)
  }>
}"""


def test_a_loop_that_ends_early_collects_only_its_steps():
    model = parsed(GROWING, w=2 * np.eye(3, dtype=np.float32), limit=np.float32(30))
    starts = (2**63 - 1, True), (2, True), (1, True)
    ours = agree(
        model, *({"x": randn(3), "most": np.array(n), "go": np.array(c)} for n, c in starts)
    )
    y, _, rows = ours.run(None, {"x": randn(3), "most": np.array(5), "go": np.array(False)})
    assert rows.shape == (0, 3)
    np.testing.assert_array_equal(y, randn(3))


def test_a_weight_that_a_loop_passes_on_is_packed_once(cli):
    text = GROWING.replace("3", "32")
    onnx.save(parsed(text, w=randn(32, 32), limit=np.float32(30)), "m.onnx")
    assert "pack(" not in cli("compile m.onnx --emit graph").partition("main {")[2]


def test_a_counted_loop_may_grow_a_value_or_a_sequence():
    text = """f (float[n] x) => (float[m] long, float[3, n] stacked) {
      none = SequenceEmpty()
      long, items = Loop(three, , x, none) <body = g (int64 i, bool c, float[] v, seq(float[]) s)
          => (bool again, float[] longer, seq(float[]) more) {
        again = Identity(c)
        longer = Concat<axis = 0>(v, x)
        factor = Cast<to = 1>(i)
        item = Mul(x, factor)
        more = SequenceInsert(s, item)
      }>
      stacked = ConcatFromSequence<axis = 0, new_axis = 1>(items)
    }"""
    agree(parsed(text, three=3), {"x": randn(2)}, {"x": randn(5)})
    fed = parsed(text.replace("(float[n] x)", "(float[n] x, int64 three)"))
    with pytest.raises(flambeau.UnsupportedError, match="sequence whose length depends on data"):
        session(fed)


def test_a_scan_along_any_axis_and_in_either_direction():
    model = parsed("""f (float[2] s, float[2, n] x) => (float[2] last, float[2, n] y) {
      last, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
          scan_input_directions = [1],
          body = g (float[2] a, float[2] b) => (float[2] c, float[2] d) {
        c = Add(a, b)
        d = Mul(a, b)
      }>
    }""")
    agree(model, {"s": randn(2), "x": randn(2, 5)}, {"s": randn(2), "x": randn(2, 1)})


def test_functions_take_attributes_and_defaults():
    opsets = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    model = parsed(f"""f (float[n] x) => (float[n] y) {{
      a = local.Outer<slope = 0.5>(x)
      y = local.Inner(a)
    }}
    {opsets} Outer <slope> (x) => (y) {{ a = local.Inner<alpha: float = @slope>(x) y = Neg(a) }}
    {opsets} Inner <alpha: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @alpha>(x) }}
    """)
    (y,) = session(model).run(None, {"x": np.float32([-4, 4])})
    assert y.tolist() == [2, -1]


def test_nodes_may_be_in_any_order():
    model = parsed("f (float[2] x) => (float[2] y) { y = Neg(a) a = Exp(x) }")
    agree(model, {"x": randn(2)})


@pytest.mark.parametrize(
    ("kind", "gates", "attributes", "more"),
    [
        ("RNN", 1, 'activations = ["Relu", "LeakyRelu"], activation_alpha = [0.1, 0.1]', ""),
        ("GRU", 3, "linear_before_reset = 0, clip = 0.7", ""),
        ("GRU", 3, "linear_before_reset = 1", ""),
        ("LSTM", 4, "clip = 0.7", ", h, p"),
        ("LSTM", 4, "input_forget = 1", ""),
    ],
)
def test_recurrent_layers_over_sequences_of_different_lengths(kind, gates, attributes, more):
    text = f"""f (float[t, 3, 5] x, int32[3] n) => (float[] y, float[] last) {{
      y, last = {kind}<hidden_size = 4, direction = "bidirectional", {attributes}>
          (x, w, r, b, n, h{more})
    }}"""
    rows = 4 * gates
    weights = {"w": randn(2, rows, 5), "r": randn(2, rows, 4), "b": randn(2, 2 * rows)}
    model = parsed(text, **weights, h=randn(2, 3, 4), p=randn(2, 12))
    agree(model, {"x": randn(6, 3, 5), "n": np.int32([6, 2, 0])}, tolerance=1e-4)


def test_a_size_in_a_branch_proves_nothing_outside_it():
    text = """f (float[n] x) => (int64[1] y, int64[1] z) {
      n = Shape(x)
      rest = Sub(n, five)
      has_rest = Greater(n, five)
      y = If(has_rest) <
        then_branch = t () => (int64[1] a) { zeros = ConstantOfShape(rest) a = Shape(zeros) },
        else_branch = e () => (int64[1] b) { b = Identity(n) }>
      is_short = Less(rest, zero)
      z = Where(is_short, zero, rest) }"""
    agree(parsed(text, five=[5], zero=[0]), {"x": randn(2)}, {"x": randn(8)})
