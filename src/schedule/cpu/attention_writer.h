// What the generators of dense attention share.
//   parallel for each batch, head and block of queries, and each split-KV part
//     start
//     for each block of keys           skipping fully masked keys at either end
//       add the keys                   to an online softmax
//     finish                           the epilogue
#pragma once

#include "graph/ops/attention.h"
#include "schedule/cpu/generators.h"

namespace flambeau {

class AttentionWriter {
 public:
  struct Blocks {
    int64_t queries, keys;
    int64_t skipped;  ///< Masked keys are skipped in runs of this length.
  };

  AttentionWriter(const Attention& op, const Tiling& tiling, bool is_split, const Blocks& blocks)
      : w_(tiling.w), op_(op), in_(tiling.in), is_split_(is_split), blocks_(blocks) {}
  AttentionWriter(const AttentionWriter&) = delete;
  AttentionWriter& operator=(const AttentionWriter&) = delete;
  virtual ~AttentionWriter() = default;

  using Output = std::function<void(const Index& at, const Expr& value)>;

  void write(const Epilogue& epilogue);
  /// Writes the work of one task in a batch of one, for a caller that makes its own tasks.
  void write_block(const Expr& head, const Expr& first_query, const Output& output);

 protected:
  using enum Attention::Operand;

  const Expr& value_width() const { return in_[kValue].size(3); }
  // These are of the running task.
  Expr query_count() const { return min(in_[kQuery].size(1) - first_query_, blocks_.queries); }
  /// The keys up to the last that any of the queries may see.
  Expr key_count() const;
  /// Elements of the operands. A query's position is in the block, and a key's in the sequence.
  Expr query(const Expr& position, const Expr& d) const {
    return in_[kQuery]({batch_, query_at(position), head_, d});
  }
  Expr of_key(Attention::Operand operand, const Expr& position, const Expr& d) const {
    return in_[operand]({batch_, position, Attention::key_head(in_, head_), d});
  }
  Expr score(const Expr& query, const Expr& key, const Expr& product) const {
    return op_.score(in_, {batch_, head_, query_at(query), key}, product);
  }
  /// A query's index in the result, up to its last axis.
  Index row_of(const Expr& query) const;

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  Writer& w_;
  const Attention& op_;
  const Tensors& in_;
  bool is_split_;
  // NOLINTEND(misc-non-private-member-variables-in-classes)

 private:
  virtual void start() = 0;
  virtual void add_keys(const Expr& first, const Expr& count) = 0;
  virtual void finish(const Output& output) = 0;

  /// Positions past the last query repeat it.
  Expr query_at(const Expr& position) const {
    return min(first_query_ + position, in_[kQuery].size(1) - 1);
  }
  void attend(const Output& output);
  void leave_out_hidden(Expr& first, Expr& count);
  void if_hidden(const Expr& first, const Expr& count, const Writer::Body& then);

  Blocks blocks_;
  Expr batch_, head_, first_query_, part_, query_magnitude_;
};

}  // namespace flambeau
