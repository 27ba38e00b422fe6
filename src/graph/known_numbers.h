// Partial evaluation, for programs that compute their sizes as small tensors.
#pragma once

#include "graph/ir.h"

namespace flambeau {

class Builder;

/// Follows one element of a tensor back through the maps that compute it, to constants and sizes.
class KnownNumbers {
 public:
  /// Tensors with more elements than this are not followed.
  static constexpr int64_t kMostElements = 256;

  void add_constant(const Value& value, const Bytes& data) { data_.emplace(value, data); }
  /// Notes that `size` is not negative, which its formula may not show.
  void add_size(const Expr& size) { sizes_.insert(size); }

  /// `e` with each load replaced by what is known of that element. A number that follows from sizes
  /// comes out as a cast of an index. What depends on data stays a load.
  Expr evaluate(const Builder& b, const Expr& e) { return evaluate(b, e, 0); }

  /// The index that an evaluated integer stands for, if it is only arithmetic on sizes.
  static std::optional<Expr> index_of(const Expr& e);
  static bool reads_data(const Expr& e) { return !nodes_of(e, Kind::Load).empty(); }

 private:
  Expr evaluate(const Builder& b, const Expr& e, int depth);
  Expr element(const Builder& b, const Expr& read, int depth);
  Expr unrolled(const Builder& b, const Expr& reduction, int depth);
  Expr over_indices(const Expr& e) const;

  ByValue<Bytes> data_;
  std::unordered_set<Expr> sizes_;
  ExprMap elements_;
};

}  // namespace flambeau
