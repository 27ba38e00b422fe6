// Attention, and rotary position embeddings. Heads are [batch, head, position, feature].
#include "frontend/aten/products.h"
#include "frontend/aten/support/iteration.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

/// From [batch, position, features], unless `x` has its heads apart already.
Tensor split_heads(Builder& b, const Tensor& x, int64_t heads) {
  if (x.rank() == 4) return x;
  require(x.rank() == 3 && heads > 0,
          "expected a tensor of rank 4, or of rank 3 and a number of heads");
  return transpose(aten::view_as(b, x, {x.size(0), x.size(1), heads, x.size(2) / heads}), 1, 2);
}

Tensor merge_heads(const Tensor& x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), x.size(1) * x.size(3)});
}

/// Repeats each head, so that there are `count`.
Tensor with_heads(Builder& b, const Tensor& x, const Expr& count) {
  b.assume(x.size(1) > 0 && eq(count % x.size(1), 0), "{} heads cannot share {}",
           {count, x.size(1)});
  return compute(with(x.shape(), 1, count),
                 [&](const Index& i) { return x(with(i, 1, i[1] / (count / x.size(1)))); });
}

/// One attention, and the terms that are added to its scores.
class Heads {
 public:
  Heads(Operation& op, Tensor q, const Tensor& k, const Tensor& v,
        const std::optional<Tensor>& past_key, const std::optional<Tensor>& past_value)
      : query(std::move(q)),
        key(after(op, past_key, k)),
        value(after(op, past_value, v)),
        past(key.size(2) - k.size(2)),
        op_(op) {
    alike({query, key});
    aten::with_shape(op.b, key, {query.size(0), value.size(1), value.size(2), query.size(3)});
    const double given = op.real("scale", 0);
    scale_ = given != 0 ? given : 1 / sqrt(cast(DType::F64, query.size(3)));
  }

  Tensor query, key, value;
  Expr past;               ///< How many of the keys are from earlier calls.
  bool is_causal = false;  ///< With the first query aligned to the first key.

  Shape scores() const { return with(query.shape(), 3, key.size(2)); }
  DType dtype() const { return widened(query.dtype()); }

  void add(const Tensor& term) {
    const Tensor all = aten::broadcast_to(op_.b, cast(dtype(), term), scores());
    bias_ = bias_ ? Tensor(scores(), bias_->element() + all.element()) : all;
  }
  /// Adds `penalty` wherever `allows` fails.
  void mask(const Formula& allows, double penalty = -INFINITY) {
    add(compute(scores(),
                [&](const Index& i) { return select(allows(i), cast(dtype(), 0), penalty); }));
  }

  Tensor result() const {
    return op_.aten("scaled_dot_product_attention", {{"query", query},
                                                     {"key", key},
                                                     {"value", cast(query.dtype(), value)},
                                                     {"attn_mask", bias_},
                                                     {"is_causal", is_causal},
                                                     {"scale", scale_},
                                                     {"enable_gqa", true}});
  }

  /// The result, and then the scores after each stage: the product, the cap, the mask and the
  /// softmax.
  Tensors in_stages(double cap) const {
    Builder& b = op_.b;
    const auto repeated = [&](const Tensor& x) {
      return cast(dtype(), with_heads(b, x, query.size(1)));
    };
    const Tensor products =
        times(op_, aten::matmul(b, widen(query), aten::transposed(repeated(key))), scale_);
    const Tensor capped =
        transform(products, [&](const Expr& e) { return cap > 0 ? aten::tanh(e / cap) * cap : e; });
    const Tensor masked = plus(op_, capped, bias_);
    const Tensor shares = b.emit(op_.aten("_safe_softmax", {{"self", masked}, {"dim", 3}}));
    return mapped(
        Tensors{aten::matmul(b, shares, repeated(value)), products, capped, masked, shares},
        [&](const Tensor& x) { return cast(query.dtype(), x); });
  }

 private:
  static Tensor after(Operation& op, const std::optional<Tensor>& before, const Tensor& x) {
    return before
               ? op.b.emit(aten::join_along(
                     op.b,
                     {aten::with_shape(op.b, *before, with(x.shape(), 2, before->size(2))), x}, 2))
               : x;
  }

  Operation& op_;
  Expr scale_;
  std::optional<Tensor> bias_;
};

Outputs standard_attention(Operation& op) {
  op.ignore("softmax_precision");  // It is never narrower than float32.
  Builder& b = op.b;
  const int64_t key_heads = op.integer("kv_num_heads", 0);
  Heads h(op, split_heads(b, op.tensor(0), op.integer("q_num_heads", 0)),
          split_heads(b, op.tensor(1), key_heads), split_heads(b, op.tensor(2), key_heads),
          op.optional(4), op.optional(5));
  if (op.has(3)) {
    // Keys beyond a short mask are hidden.
    const Tensor given = aten::at_least(4, op.tensor(3, 0, 4));
    const bool is_short = op.opset() >= 24 && guess(given.size(3)) != guess(h.key.size(2));
    if (is_short) b.assume(given.size(3) <= h.key.size(2), "the mask is longer than the keys");
    const Tensor mask =
        !is_short ? given : compute(with(given.shape(), 3, h.key.size(2)), [&](const Index& i) {
          return read_or(given, i, given.dtype() == DType::Bool ? Expr(false) : -INFINITY);
        });
    mask.dtype() == DType::Bool ? h.mask(aten::broadcast_to(b, mask, h.scores())) : h.add(mask);
  }
  Formula position = [&](const Index& i) { return i[2] + h.past; };
  if (op.has(6)) {
    const Tensor lengths = aten::with_shape(b, op.tensor(6), {h.query.size(0)});
    h.mask([&](const Index& i) { return i[3] < aten::as_index(lengths({i[0]})); });
    position = [&, lengths](const Index& i) {
      return i[2] + aten::as_index(lengths({i[0]})) - h.query.size(2);
    };
  }
  const double cap = op.real("softcap", 0);
  const bool is_staged = cap > 0 || op.wants(3), is_causal = op.flag("is_causal");
  const auto window = [&](const char* name) {
    return std::min(op.integer(name, -1), kElements.most);
  };
  const int64_t left = window("left_window_size"), given_right = window("right_window_size"),
                right = is_causal ? 0 : given_right;
  h.is_causal = is_causal && h.past.is(0) && !op.has(6) && !is_staged;
  if (left >= 0) h.mask([&](const Index& i) { return position(i) - i[3] <= left; });
  if (right >= 0 && !h.is_causal) {
    h.mask([&](const Index& i) { return i[3] - position(i) <= right; });
  }
  const int64_t stage = op.integer("qk_matmul_output_mode", 0);
  require(0 <= stage && stage <= 3, "qk_matmul_output_mode is ", stage);
  const Tensors made = is_staged ? h.in_stages(cap) : Tensors(5, h.result());
  return Tensors{op.tensor(0).rank() == 3 ? merge_heads(made[0]) : made[0], h.key, h.value,
                 made[1 + stage]};
}

/// ONNX Runtime's masks: the length of each sequence, its end and then its start, or a flag for
/// each key or for each score. A hidden key gets a finite penalty.
Tensor attend_with_padding(Operation& op, Heads& h, int64_t mask_input,
                           const std::optional<Tensor>& bias) {
  const double penalty = op.real("mask_filter_value", -10000);
  const Expr &batch = h.query.size(0), &keys = h.key.size(2);
  if (op.has(mask_input)) {
    const Tensor given = cast(DType::I64, op.tensor(mask_input, 1, 3));
    if (given.rank() == 1) {
      const int64_t rows = given.size(0) == 2 * batch ? 2 : 1;
      const Tensor edges = aten::view_as(op.b, given, {rows, batch});
      h.mask(
          [&](const Index& i) {
            return cast(DType::I64, i[3]) < edges({0, i[0]}) &&
                   (rows == 1 || cast(DType::I64, i[3]) >= edges({1, i[0]}));
          },
          penalty);
    } else {
      const Tensor flags = aten::broadcast_to(op.b, given.rank() == 2 ? unsqueeze(given, 1) : given,
                                              {batch, h.query.size(2), keys});
      h.mask([&](const Index& i) { return flags(without(i, 1)) > 0; }, penalty);
    }
  }
  if (bias) h.add(*bias);
  const bool is_causal = op.flag("unidirectional");
  const Expr& queries = h.query.size(2);
  h.is_causal = is_causal && h.past.is(0) && keys == queries;
  if (is_causal && !h.is_causal) {  // The last query sees every key, however many there are.
    h.mask([&](const Index& i) { return i[3] <= i[2] + h.past || eq(i[2], queries - 1); });
  }
  return merge_heads(h.result());
}

/// Self-attention over a projection that holds the queries, the keys and the values.
Outputs attend_to_projection(Operation& op, const Tensor& projection, int64_t mask_input,
                             int64_t past_input, const std::optional<Tensor>& bias) {
  op.require_default("do_rotary");
  op.require_default("past_present_share_buffer");
  op.ignore("rotary_embedding_dim");
  const Exprs listed = op.numbers("qkv_hidden_sizes");
  const Exprs widths = listed.empty() ? Exprs(3, projection.size(2) / 3) : listed;
  require(widths.size() == 3, "expected three sizes in qkv_hidden_sizes");
  const Tensors parts = mapped(
      aten_results(op.b, "split", {{"self", projection}, {"split_sizes", widths}, {"dim", 2}}, 3),
      [&](const Tensor& x) { return split_heads(op.b, x, op.integer("num_heads")); });
  const auto earlier = [&](int64_t which) -> std::optional<Tensor> {
    if (!op.has(past_input)) return std::nullopt;
    return op.aten("select", {{"self", op.tensor(past_input, 5, 5)}, {"dim", 0}, {"index", which}});
  };
  Heads h(op, parts[0], parts[1], parts[2], earlier(0), earlier(1));
  const Tensor y = attend_with_padding(op, h, mask_input, bias);
  return op.wants(1) ? Tensors{y, aten::stack(op.b, {h.key, h.value}, 0)} : Tensors{y};
}

Outputs project_and_attend(Operation& op) {
  const Tensor product =
      op.aten("matmul", {{"self", op.tensor(0, 3, 3)}, {"other", op.tensor(1, 2, 2)}});
  return attend_to_projection(op, plus(op, product, op.optional(2)), 3, 4, op.optional(5));
}

Outputs project_integers_and_attend(Operation& op) {
  const Tensor product = quantised_product(op.b, op.tensor(0, 3, 3), op.tensor(3), op.optional(6),
                                           op.tensor(1, 2, 2), op.tensor(4), op.optional(7));
  return attend_to_projection(op, plus(op, product, op.tensor(2)), 5, 8, std::nullopt);
}

Outputs multi_head_attention(Operation& op) {
  if (!op.has(1) || !op.has(2)) refuse({"a query, a key and a value", "packed ones"});
  Expr first = 0;
  const Tensors parts = mapped(sequence(0, 3), [&](int64_t input) {
    Tensor x = op.tensor(input, 3, input == 0 ? 3 : 4);
    if (op.has(3) && x.rank() == 3) {
      x = plus(
          op, x,
          op.aten(
              "narrow",
              {{"self", op.tensor(3, 1, 1)}, {"dim", 0}, {"start", first}, {"length", x.size(2)}}));
      first = first + x.size(2);
    }
    return split_heads(op.b, x, op.integer("num_heads"));
  });
  Heads h(op, parts[0], parts[1], parts[2], op.optional(6), op.optional(7));
  return Tensors{attend_with_padding(op, h, 4, op.optional(5)), h.key, h.value};
}

/// Turns each pair of the first features. `cosines` and `sines` are [batch, position, pairs].
Tensor rotate_pairs(Operation& op, const Tensor& given, int64_t heads, const Tensor& cosines,
                    const Tensor& sines) {
  const Tensor x = widen(split_heads(op.b, given, heads));
  const int64_t asked = op.integer("rotary_embedding_dim", 0);
  const Expr half = (asked > 0 ? asked : x.size(3)) / 2;
  op.b.assume(2 * half <= x.size(3), "rotary_embedding_dim is wider than a head");
  const auto table = [&](const Tensor& t) {
    return aten::broadcast_to(op.b, cast(x.dtype(), t), {x.size(0), x.size(2), half});
  };
  const Tensor cos = table(cosines), sin = table(sines);
  const bool is_interleaved = op.flag("interleaved");
  const Tensor y = compute(x.shape(), [&](const Index& i) {
    const Expr pair = is_interleaved ? i[3] / 2 : i[3] % half,
               side = is_interleaved ? i[3] % 2 : i[3] / half;
    const Expr other = x(with(i, 3, i[3] + (1 - 2 * side) * (is_interleaved ? 1 : half)));
    const Index at{i[0], i[2], pair};
    return cast(given.dtype(),
                guard(i[3] < 2 * half,
                      x(i) * cos(at) + select(eq(side, 0), -other, other) * sin(at), x(i)));
  });
  return given.rank() == 3 ? merge_heads(y) : y;
}

Outputs rotary_embedding(Operation& op) {
  const auto table = [&](int64_t input) {
    return op.has(3) ? op.aten("embedding", {{"weight", op.tensor(input, 2, 2)},
                                             {"indices", op.tensor(3, 2, 2)}})
                     : op.tensor(input, 3, 3);
  };
  return rotate_pairs(op, op.tensor(0), op.integer("num_heads", 0), table(1), table(2));
}

/// Gives the result, the last state, and every state. A state is [batch, head, key feature, value
/// feature]; graph/ops/recurrence.h has the same rule, over a paged cache.
Outputs linear_attention(Operation& op) {
  op.ignore("chunk_size");
  Builder& b = op.b;
  const int64_t rule = op.choice("update_rule", {"gated_delta", "gated", "delta", "linear"});
  const int64_t key_heads = op.integer("kv_num_heads"), asked = op.integer("v_num_heads", 0),
                heads = asked != 0 ? asked : key_heads;
  const auto by_head = [&](int64_t input, int64_t count) {
    return split_heads(b, widen(op.tensor(input, 3, 3)), count);
  };
  const Tensor values = by_head(2, heads), keys = with_heads(b, by_head(1, key_heads), heads),
               given = by_head(0, op.integer("q_num_heads"));
  const Tensor queries = with_heads(b, given, max(given.size(1), heads));
  aten::with_shape(b, queries,
                   with(aten::with_shape(b, keys, with(values.shape(), 3, keys.size(3))).shape(), 1,
                        queries.size(1)));
  const Shape shape{values.size(0), heads, keys.size(3), values.size(3)};
  const Tensor start = aten::with_shape(
      b, op.optional(3).value_or(full(shape, cast(op.tensor(0).dtype(), 0))), shape);
  std::optional<Tensor> decay, rate;
  if (rule <= 1) decay = aten::broadcast_to(b, cast(keys.dtype(), by_head(4, heads)), keys.shape());
  if (rule % 2 == 0) {
    rate = aten::broadcast_to(
        b, cast(keys.dtype(), by_head(5, op.fixed(op.tensor(5, 3, 3).size(2)))), values.shape());
  }
  const double factor = op.real("scale", 0);
  const Expr scale =
      cast(keys.dtype(), factor != 0 ? factor : 1 / sqrt(cast(DType::F64, shape[2])));
  const Tensors made = aten::scan_loop(
      b, values.size(2), {cast(keys.dtype(), start)},
      [&](Builder& body, const Expr& t, const Tensors& carried) {
        const auto now = [&](const Tensor& x, const Index& i, const Expr& feature) {
          return x({i[0], i[1], t, feature});
        };
        const auto read = [&](const Tensor& by, const Tensor& state) -> Tensor {
          const Tensor all = with_heads(body, state, by.size(1));
          return body.emit(compute(without(all.shape(), 2), [&](const Index& i) {
            return reduce_over(Combiner::Sum, {shape[2]}, [&](const Index& k) {
              return now(by, i, k[0]) * all(inserted(i, 2, k[0]));
            });
          }));
        };
        const Tensor old = compute(shape, [&](const Index& i) {
          return decay ? carried[0](i) * exp(now(*decay, i, i[2])) : carried[0](i);
        });
        const Tensor recalled = read(keys, old);
        const Tensor state = body.emit(compute(shape, [&](const Index& i) {
          const Expr value = now(values, i, i[3]);
          return old(i) +
                 now(keys, i, i[2]) *
                     (rate ? (value - recalled(without(i, 2))) * now(*rate, i, i[3]) : value);
        }));
        return part(
            Tensors{state,
                    transform(read(queries, state), [&](const Expr& e) { return e * scale; }),
                    state},
            0, op.wants(2) ? 3 : 2);
      });
  return Tensors{cast(op.tensor(0).dtype(), merge_heads(move_axis(made[1], 0, 2))),
                 cast(start.dtype(), made[0]), cast(start.dtype(), move_axis(made.back(), 0, 1))};
}

}  // namespace

Converters attention() {
  return {
      {"Attention", standard_attention},
      {"ms.Attention", project_and_attend},
      {"ms.QAttention", project_integers_and_attend},
      {"ms.MultiHeadAttention", multi_head_attention},
      {"RotaryEmbedding", rotary_embedding},
      {"LinearAttention", linear_attention},
  };
}

}  // namespace flambeau::onnx
