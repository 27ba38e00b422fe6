#include "frontend/trace/kv_cache.h"

#include "expr/dot.h"
#include "frontend/aten/support/shapes.h"
#include "loops/views.h"

namespace flambeau {
namespace {

/// The pool offset for each element of [tokens, key or value, kv_heads, token_elements].
Tensor places_in_pool(const Tensors& operands, const Shape& shape) {
  const PagedOperands x(operands);
  const Shape& pool = operands[PagedAttention::kPool].shape();
  return compute(shape, [&](const Index& i) {
    const Expr position = x.position(i[0]), page = x.page(x.sequence(i[0]), position / kPageTokens);
    const auto offset = [&](PagedOperands::Side side) {
      const Expr element = x.stored(side, page, i[2], position % kPageTokens, i[3]);
      return cast(DType::I64, flatten(part(element.args(), 1), pool));
    };
    return select(eq(i[1], 0), offset(PagedOperands::kKey), offset(PagedOperands::kValue));
  });
}

/// The integers [tokens, heads, padded width] and the scales [tokens, heads] of each head.
Tensors quantised_heads(Builder& b, std::string_view format, Rotation rotation, const Tensor& x) {
  const int64_t width = constant(x.size(2)),
                padded = token_elements(DType::I8, width) - kScaleBytes;
  const Values made = b.emit_all(Quantise{&number_format(format), width, padded, rotation}, {x});
  return {reshape(made[0], with(x.shape(), 2, padded)), reshape(made[1], without(x.shape(), 2))};
}

/// Keys or values, as the elements of a pool. An int8 key is rotated, since keys have outliers in
/// the same few dimensions of every token.
Tensor as_stored(Builder& b, DType page_dtype, Rotation rotation, const Tensor& x) {
  if (page_dtype != DType::I8) return cast(page_dtype, x);
  const Tensors parts = quantised_heads(b, "i8x4", rotation, x);
  const Tensor scales = compute(with(x.shape(), 2, kScaleBytes), [&](const Index& i) {
    const Expr bits = bitcast(DType::I32, parts[1](without(i, 2)));
    return cast(DType::I8, element_of_word(DType::I8, bits, i[2]));
  });
  return concat({parts[0], scales}, 2);
}

builtin::BeginStep<InGraph> begin_step(Builder& b, const Tensor& cache, const Tensor& sequences,
                                       const Tensor& counts, const Expr& tokens) {
  for (const Tensor& x : {sequences, counts}) {
    require(x.rank() == 1 && x.dtype() == DType::I64, "sequences and counts must be int64 vectors");
  }
  const Expr most_pages = symbol("pages", {1, Interval::kMax}), query_tiles = symbol("query_tiles");
  const auto table = [](Shape shape) { return Value(TensorType{DType::I64, std::move(shape)}); };
  builtin::BeginStep<InGraph> begin{.cache = b.emit(cache),
                                    .sequences = b.emit(sequences),
                                    .counts = b.emit(counts),
                                    .tokens = tokens,
                                    .step = Value(object_type()),
                                    .positions = table({tokens}),
                                    .block_table = table({sequences.size(0), most_pages}),
                                    .token_table = table({tokens, 2}),
                                    .query_tiles = table({query_tiles, 2})};
  b.append(call_node(begin, {most_pages, query_tiles}));
  return begin;
}

/// Calls a built-in function that takes the step and `choice`, and returns two borrowed tables.
template <template <class> class Read>
Tensors read_tables(Builder& b, const builtin::BeginStep<InGraph>& begin, const auto& choice) {
  const Expr most_pages = symbol("pages", {1, Interval::kMax});
  const Read<InGraph> read{begin.step, choice,
                           Value(TensorType{DType::I64, {begin.block_table.size(0), most_pages}}),
                           Value(begin.token_table.type())};
  b.append(call_node(read, {most_pages}));
  return {read.block_table, read.token_table, begin.query_tiles};
}

}  // namespace

CacheStepCalls::CacheStepCalls(Builder& b, const Tensor& cache, const Tensor& sequences,
                               const Tensor& counts, const Expr& tokens)
    : begin_(begin_step(b, cache, sequences, counts, tokens)) {}

Value CacheStepCalls::append(Builder& b, int64_t layer, const Tensors& tables, const Tensor& key,
                             const Tensor& value, int64_t window, DType page_dtype) const {
  require(key.rank() == 3 && key.size(2).as_int(), "expected keys of [tokens, kv_heads, head_dim]");
  const Tensor alike = aten::with_shape(b, value, key.shape());
  const Expr pages = symbol("pool_pages", {1, Interval::kMax});
  const int64_t elements = token_elements(page_dtype, constant(key.size(2)));
  const Value lent(TensorType{page_dtype, {pages, 2, key.size(1), elements * kPageTokens}});
  b.append(call_node<builtin::OpenLayer>({.step = begin_.step,
                                          .layer = layer,
                                          .window = window,
                                          .tokens = key.size(0),
                                          .kv_heads = key.size(1),
                                          .head_dim = key.size(2),
                                          .pool = lent},
                                         {pages}));

  const Tensor updates = concat({unsqueeze(as_stored(b, page_dtype, Rotation::Fine, key), 1),
                                 unsqueeze(as_stored(b, page_dtype, Rotation::None, alike), 1)},
                                1);
  const Tensor like_query =
      page_dtype == DType::I8 ? padded_to_multiple(key, kByteCacheWidth) : key;
  const Tensor places = places_in_pool(joined({like_query, lent}, tables), updates.shape());
  const Value pool = b.emit(Scatter{.parallel_axes = {0, 1, 2, 3}}, {lent, places, updates});
  close(b, layer, pool);
  return pool;
}

void CacheStepCalls::close(Builder& b, int64_t layer, const Value& pool) const {
  b.append(call_node<builtin::CloseLayer>({.step = begin_.step, .pool = pool, .layer = layer}));
}

Value CacheStepCalls::attend(Builder& b, const PagedAttention& op, Tensors in,
                             const std::optional<Tensor>& ahead) const {
  using enum PagedAttention::Operand;
  const Tensor query = in.at(kQuery);
  require(query.rank() == 3 && query.size(2).as_int(),
          "expected queries of [tokens, heads, head_dim]");
  if (op.window != 0 || ahead) in.at(kTokens) = concat({in[kTokens], unsqueeze(positions(), 1)}, 1);
  if (ahead) {
    in[kTokens] =
        concat({in[kTokens], unsqueeze(aten::with_shape(b, *ahead, positions().shape()), 1)}, 1);
  }
  if (in.at(kPool).dtype() == DType::I8) {
    const Tensors parts = quantised_heads(b, "i16x2", Rotation::Fine, query);
    const int64_t mixed = mixed_count(Rotation::Fine, constant(parts[0].size(2)));
    in = inserted(with(in, kQuery, parts[0]), kQueryScales,
                  transform(parts[1], [&](const Expr& scale) { return scale * mixed; }));
  }
  return b.emit(cast(query.dtype(), slice(b.emit(op, in), 2, 0, query.size(2))));
}

Tensor CacheStepCalls::products(Builder& b, const Tensors& in, const Expr& length) {
  const PagedOperands x(in);
  require(!x.is_quantised(), "expected keys of floats");
  // A page's keys lie side by side, so they get an axis of their own.
  const Shape rows = without(x.query().shape(), 2);
  const Tensor by_page =
      b.emit(compute(joined(rows, {x.most_pages(), kPageTokens}), [&](const Index& i) {
        return x.product(i[0], i[1], i[2] * kPageTokens + i[3]);
      }));
  return compute(joined(rows, {length}), [&](const Index& i) {
    return by_page({i[0], i[1], min(i[2] / kPageTokens, x.most_pages() - 1), i[2] % kPageTokens});
  });
}

Value CacheStepCalls::open_states(Builder& b, int64_t layer, const Expr& elements) const {
  require(elements.as_int().has_value(), "a recurrent state must have a fixed size");
  const Expr pages = symbol("pool_pages", {1, Interval::kMax});
  const Value lent(TensorType{DType::F32, {pages, elements}});
  b.append(call_node<builtin::OpenStates>(
      {.step = begin_.step, .layer = layer, .elements = elements, .pool = lent}, {pages}));
  return lent;
}

Value CacheStepCalls::history(Builder& b, int64_t layer, const Tensors& tables, const Tensor& x,
                              int64_t count) const {
  require(x.rank() == 2 && x.dtype() == DType::F32 && count > 0,
          "expected float32 [tokens, width], and a positive count");
  const Expr &tokens = x.size(0), &width = x.size(1);
  const Tensor lent = open_states(b, layer, count * width), rows = b.emit(x);
  const StateTables table(joined({lent}, tables));
  // It is copied, so that nothing reads the pool after the scatter has begun.
  const Tensor past =
      b.emit(Copy(), {compute({table.runs(), count, width}, [&](const Index& i) {
               const Expr page = table.page_before(i[0]);
               return select(page < 0, 0, lent({max(page, 0), i[1] * width + i[2]}));
             })});
  const Value windows = b.emit(compute({tokens, count + 1, width}, [&](const Index& i) {
    const Expr run = table.run_of(i[0]), place = i[0] - table.first_token(run) + i[1];
    return select(place < count, past({run, clamp(place, 0, count - 1), i[2]}),
                  rows({max(i[0] + i[1] - count, 0), i[2]}));
  }));
  // The offsets of a token that has no page are negative, so the scatter skips them.
  const Tensor places = compute({tokens, count, width}, [&](const Index& i) {
    return cast(DType::I64, (table.page_after(i[0]) * count + i[1]) * width + i[2]);
  });
  close(b, layer,
        b.emit(Scatter{.parallel_axes = {0, 1, 2}}, {lent, places, slice(windows, 1, 1, count)}));
  return windows;
}

Value CacheStepCalls::recur(Builder& b, int64_t layer, const Tensors& tables,
                            const Tensors& in) const {
  require(in.size() > 2 && in[1].rank() == 3 && in[2].rank() == 3,
          "expected queries, keys and values of [tokens, heads, width]");
  const Tensor lent = open_states(b, layer, in[2].size(1) * in[1].size(2) * in[2].size(2));
  const Values made = b.emit_all(Recurrence(), joined(joined({lent}, tables), in));
  close(b, layer, made[0]);
  return made[1];
}

Tensors CacheStepCalls::state_tables(Builder& b, int64_t group) const {
  const builtin::ReadStates<InGraph> read{
      begin_.step, group, Value(TensorType{DType::I64, {begin_.block_table.size(0), 3}}),
      Value(begin_.token_table.type())};
  b.append(call_node(read));
  return {read.runs, read.saves};
}

Tensors CacheStepCalls::own_tables(Builder& b, int64_t group) const {
  if (group == 0) return {begin_.block_table, begin_.token_table, begin_.query_tiles};
  return read_tables<builtin::ReadGroup>(b, begin_, Expr(group));
}

Tensors CacheStepCalls::tables_of_sources(Builder& b, const Tensor& sources) const {
  require(sources.rank() == 1 && sources.dtype() == DType::I64, "sources must be an int64 vector");
  return read_tables<builtin::ReadSources>(b, begin_, b.emit(sources));
}

void commit_cache_steps(Function& function) {
  std::vector<Node> commits;
  for (const Node& node : function.nodes) {
    if (is_call_of<builtin::BeginStep>(node)) {
      commits.push_back(call_node<builtin::CommitStep>({node.output()}));
    }
  }
  function.nodes = joined(std::move(function.nodes), commits);
}

}  // namespace flambeau
