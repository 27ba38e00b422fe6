//   parallel for each sequence, head, and block of the state's columns
//     load the block, which then stays in the CPU's first cache
//     for each token
//       for each row          key . S, only for the delta rule; vectorised along the columns
//       for each row          update S, and add up query . S
//       store the block, if this token's state is saved
// In the pool, each block is contiguous.
#include "graph/ops/recurrence.h"

#include "abi/kv_cache_layout.h"

namespace flambeau {
namespace {

/// Several registers wide, so that the sums do not wait for one another.
constexpr int64_t kStateColumns = 64;

class RecurrenceWriter {
  using enum Recurrence::Operand;

 public:
  RecurrenceWriter(Writer& w, const Tensors& in, const Arrays& out)
      : w_(w), in_(in), out_(out), tables_(in), rows_(in[kKey].size(2)) {}

  void write() {
    const Expr &heads = in_[kValue].size(1), &columns = in_[kValue].size(2);
    const Index task = w_.tasks({tables_.runs(), heads, ceil_div(columns, kStateColumns)},
                                2 * element_count(in_[kValue].shape()) * rows_);
    head_ = task[1];
    first_column_ = task[2] * kStateColumns;
    width_ = (columns % kStateColumns).is(0) ? Expr(kStateColumns)
                                             : min(columns - first_column_, kStateColumns);
    state_ = w_.allocate("state", DType::F32, rows_ * kStateColumns);
    const Expr before = w_.let("before", tables_.page_before(task[0]));
    w_.branch(
        ne(before, kNoPage),
        [&] { for_block(before, [&](const Expr& own, const Expr& at) { w_.store(own, at); }); },
        [&] {
          for_block(0, [&](const Expr& own, const Expr&) { w_.store(own, cast(DType::F32, 0)); });
        });
    const Expr first = w_.let("first", tables_.first_token(task[0]));
    w_.loop("token", w_.let("count", tables_.token_count(task[0])), [&](const Expr& i) {
      advance(first + i);
      const Expr after = w_.let("after", tables_.page_after(first + i));
      w_.branch(ne(after, kNoPage), [&] {
        for_block(after, [&](const Expr& own, const Expr& at) { w_.store(at, own); });
      });
    });
  }

 private:
  /// `body` gets each element of the block, and the same element of a page.
  void for_block(const Expr& page, const std::function<void(const Expr&, const Expr&)>& body) {
    const Expr start = w_.let("start", max(page, 0) * in_[kPool].size(1) +
                                           (head_ * in_[kValue].size(2) + first_column_) * rows_);
    w_.vector(width_, kStateColumns, [&](const Expr& lane) {
      w_.loop("row", rows_, [&](const Expr& row) {
        body(state_[row * kStateColumns + lane], out_[0][start + row * width_ + lane]);
      });
    });
  }

  /// A token's decay, by row and column. One that the columns share is computed beforehand.
  std::function<Expr(const Expr&, const Expr&)> decay_of(const Expr& token) {
    const Tensor& decay = in_[kDecay];
    const bool by_row = !decay.size(2).is(1);
    if (!decay.size(3).is(1)) {
      return [this, token, by_row](const Expr& row, const Expr& column) {
        return in_[kDecay]({token, head_, by_row ? row : Expr(0), column});
      };
    }
    if (!by_row) {
      return [all = w_.let("decay", decay({token, head_, 0, 0}))](const Expr&, const Expr&) {
        return all;
      };
    }
    const Array factors = w_.allocate("decay", DType::F32, rows_);
    w_.vector_loop(rows_, kStateColumns / 4,
                   [&](const Expr& row) { w_.store(factors[row], decay({token, head_, row, 0})); });
    return [factors](const Expr& row, const Expr&) { return factors[row]; };
  }

  void advance(const Expr& token) {
    const Expr group = head_ / (in_[kValue].size(1) / in_[kKey].size(1));
    const auto decay = decay_of(token);
    w_.vector(width_, kStateColumns, [&](const Expr& lane) {
      const Index at{token, head_, first_column_ + lane};
      const auto element = [&](const Expr& row) { return state_[row * kStateColumns + lane]; };
      const auto key = [&](const Expr& row) { return in_[kKey]({token, group, row}); };
      Expr update = in_[kValue](at);
      if (std::ssize(in_) > kBeta) {
        const Expr known = w_.cell("known", cast(DType::F32, 0));
        w_.loop("row", rows_, [&](const Expr& row) {
          w_.store(known, fma(element(row), decay(row, at[2]) * key(row), known));
        });
        update = (update - known) * in_[kBeta]({token, head_});
      }
      update = w_.let("update", update);
      const Expr sum = w_.cell("sum", cast(DType::F32, 0));
      w_.loop("row", rows_, [&](const Expr& row) {
        const Expr next = w_.let("next", fma(key(row), update, element(row) * decay(row, at[2])));
        w_.store(element(row), next);
        w_.store(sum, fma(next, in_[kQuery]({token, group, row}), sum));
      });
      w_.store(out_[1][flatten(at, in_[kValue].shape())], sum);
    });
  }

  Writer& w_;
  const Tensors& in_;
  const Arrays& out_;
  StateTables tables_;
  Expr rows_;
  // Of the running task.
  Expr head_, first_column_, width_;
  Array state_;
};

}  // namespace

Types Recurrence::infer(Operands& in) {
  in.require_count(kBeta, kBeta + 1);
  require(in[kPool].rank() == 2 && in[kRuns].rank() == 2 && in[kKey].rank() == 3 &&
              in[kValue].rank() == 3 && in[kDecay].rank() == 4,
          "expected a pool, its tables, queries, keys, values and decays, got ", join(in.types()));
  const Shape &key = in[kKey].shape, &value = in[kValue].shape, &decay = in[kDecay].shape;
  for (const Expr& size : joined(part(key, 1), part(value, 1))) {
    require(size.as_int().value_or(0) > 0, "the heads and their widths must be fixed and positive");
  }
  const Expr &tokens = value[0], &heads = value[1];
  in.assume(eq(heads % key[1], 0), heads, " heads cannot share ", key[1], " keys");
  in.assume_type(kPool, "pool", {DType::F32, {in[kPool].shape[0], heads * key[2] * value[2]}});
  in.assume_type(kRuns, "table of runs", {DType::I64, {in[kRuns].shape[0], 3}});
  in.assume_type(kSaves, "table of saves", {DType::I64, {tokens, 2}});
  for (const Operand each : {kQuery, kKey}) {
    in.assume_type(each, "query and key", {DType::F32, with(key, 0, tokens)});
  }
  in.assume_type(kValue, "value", {DType::F32, value});
  in.assume_type(
      kDecay, "decay",
      {DType::F32,
       {tokens, heads, decay[2].is(1) ? decay[2] : key[2], decay[3].is(1) ? decay[3] : value[2]}});
  if (in.count() > kBeta) in.assume_type(kBeta, "beta", {DType::F32, {tokens, heads}});
  return {in[kPool], in[kValue]};
}

Cost Recurrence::cost(const Tensors& in) {
  const Expr states = in[kRuns].size(0) * in[kPool].size(1);
  const int64_t for_element = std::ssize(in) > kBeta ? 7 : 5;
  return {for_element * in[kValue].size(0) * in[kPool].size(1),
          with(cost_of(0, in).reads, kPool, states), states};
}

void Recurrence::write(Writer& w, const Tensors& in, const Arrays& out) {
  RecurrenceWriter(w, in, out).write();
}

}  // namespace flambeau
