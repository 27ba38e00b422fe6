#include "schedule/cpu/attention_writer.h"

#include <cmath>

#include "loops/reduction.h"

namespace flambeau {

void AttentionWriter::write(const Epilogue& epilogue) {
  const Tensor &queries = in_[kQuery], &key = in_[kKey];
  const Expr parts = is_split_ ? SplitKv::count(key.size(1)) : 1;
  // An epilogue that quantises needs whole blocks, which may span several heads.
  const int64_t columns =
      epilogue.block() == 0 ? 0 : std::lcm(constant(value_width()), epilogue.block());
  const Expr heads = columns == 0 ? 1 : columns / value_width();
  const Index task = w_.tasks(
      {queries.size(0), queries.size(2) / heads, ceil_div(queries.size(1), blocks_.queries), parts},
      element_count(queries.shape()) * key.size(1));
  batch_ = task[0];
  head_ = task[1];
  first_query_ = task[2] * blocks_.queries;
  part_ = task[3];
  if (columns == 0) return attend(std::cref(epilogue));

  const Array results = w_.allocate("results", widened(queries.dtype()), blocks_.queries * columns);
  w_.loop("head", heads, [&](const Expr& head) {
    head_ = task[1] * heads + head;
    attend([&](const Index& at, const Expr& value) {
      w_.store(results[(at[1] - first_query_) * columns + head * value_width() + at[3]], value);
    });
  });
  w_.loops({query_count(), columns / epilogue.block()}, [&](const Index& i) {
    epilogue.write_block([&](const Expr& place) -> Epilogue::Element {
      const Expr column = i[1] * epilogue.block() + place;
      return {{batch_, first_query_ + i[0], task[1] * heads + column / value_width(),
               column % value_width()},
              results[i[0] * columns + column]};
    });
  });
}

void AttentionWriter::write_block(const Expr& head, const Expr& first_query, const Output& output) {
  batch_ = part_ = 0;
  head_ = head;
  first_query_ = first_query;
  attend(output);
}

Expr AttentionWriter::key_count() const {
  const Expr& all = in_[kKey].size(1);
  return op_.causal ? min(all, first_query_ + blocks_.queries) : all;
}

Index AttentionWriter::row_of(const Expr& query) const {
  const Index whole{batch_, first_query_ + query, head_};
  return is_split_ ? joined(whole, {part_}) : whole;
}

void AttentionWriter::attend(const Output& output) {
  start();
  const bool may_hide_keys =
      in_.size() > kMask && !refuted(op_.hides(in_, coordinates(in_[kMask].shape())));
  if (may_hide_keys) {
    const auto size = [&](const Index& i) { return abs(widen(query(i[0], i[1]))); };
    query_magnitude_ =
        lower_reductions(w_, reduce_over(Combiner::Sum, {query_count(), in_[kQuery].size(3)}, size),
                         Reductions::Vectorised);
  }
  const Expr keys = key_count(), own_keys = is_split_ ? SplitKv::keys_in(part_, keys) : keys;
  w_.loop("block", ceil_div(own_keys, blocks_.keys), [&](const Expr& block) {
    Expr first = is_split_ ? w_.let("first", SplitKv::position(part_, block * blocks_.keys))
                           : block * blocks_.keys;
    Expr count = w_.let("keys", clamp(keys - first, 0, blocks_.keys));
    if (may_hide_keys) leave_out_hidden(first, count);
    add_keys(first, count);
  });
  finish(output);
}

// Narrows the block to skip fully masked tiles at either end. Their weights would be zero, so
// the sums are bit-identical.
void AttentionWriter::leave_out_hidden(Expr& first, Expr& count) {
  const Expr tiles = ceil_div(count, blocks_.skipped);
  const auto hidden_run = [&](const Expr& most, const std::function<Expr(const Expr&)>& tile_at) {
    const Expr run = w_.cell("hidden", cast(DType::I64, 0));
    w_.loop("tile", most, [&](const Expr& t) {
      const Expr start = tile_at(t) * blocks_.skipped;
      w_.branch(eq(run, cast(DType::I64, t)), [&] {
        if_hidden(first + start, min(count - start, blocks_.skipped),
                  [&] { w_.store(run, run + 1); });
      });
    });
    return w_.let("hidden", clamp(cast(DType::Index, run), 0, blocks_.keys));
  };
  const Expr end = tiles - hidden_run(tiles, [&](const Expr& t) { return tiles - 1 - t; });
  const Expr begin = hidden_run(end, std::identity());
  count = w_.let(
      "keys", clamp(min(end * blocks_.skipped, count) - begin * blocks_.skipped, 0, blocks_.keys));
  first = w_.let("first", first + begin * blocks_.skipped);
}

// Runs `then` if these keys are masked for every query, and can be skipped. A masked key still
// gives NaN if its product or its value is not finite, so that is tested too.
void AttentionWriter::if_hidden(const Expr& first, const Expr& count, const Writer::Body& then) {
  const Expr hidden = reduce_over(Combiner::Min, {query_count(), count}, [&](const Index& i) {
    return op_.hides(in_, {batch_, head_, first_query_ + i[0], first + i[1]});
  });
  const auto magnitude = [&](Attention::Operand operand) {
    return reduce_over(Combiner::Sum, {count, in_[operand].size(3)}, [&](const Index& i) {
      return abs(widen(of_key(operand, first + i[0], i[1])));
    });
  };
  const auto holds = [&](const Expr& e) { return lower_reductions(w_, e, Reductions::Vectorised); };
  // Testing one element first rules out most of the tiles that are not masked.
  w_.branch(op_.hides(in_, {batch_, head_, query_at(blocks_.queries - 1), first}), [&] {
    w_.branch(holds(hidden && magnitude(kValue) < INFINITY &&
                    magnitude(kKey) * query_magnitude_ < Attention::kLargestProduct),
              then);
  });
}

}  // namespace flambeau
