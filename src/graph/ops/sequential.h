// Operators whose elements depend on one another, so that they are defined by loops.
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// An inclusive scan along an axis, such as cumsum.
struct Scan {
  Combiner combiner = Combiner::Sum;
  int64_t axis = 0;

  static constexpr std::string_view name = "scan";
  static auto fields() {
    return std::tuple{Field{"combiner", &Scan::combiner}, Field{"axis", &Scan::axis}};
  }
  bool operator==(const Scan&) const = default;

  /// As in PyTorch, the running total of float32 is kept in float64.
  static DType accumulator(DType dtype) { return dtype == DType::F32 ? DType::F64 : dtype; }

  TensorType infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Array& out) const;
};

/// (flags, ends): the int64 positions of a vector's `count` true flags. For each block of flags,
/// `ends` is the number of true ones up to the block's end, so that blocks run in parallel.
struct TrueOffsets {
  enum Operand : uint8_t { kFlags, kEnds };
  static constexpr int64_t kBlock = 256;

  Expr count;

  static constexpr std::string_view name = "true_offsets";
  static auto fields() { return std::tuple{Field{"count", &TrueOffsets::count}}; }
  bool operator==(const TrueOffsets&) const = default;

  TensorType infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Array& out) const;
};

/// The int64 indices that sort an axis. The sort is stable, and NaN is the greatest. An optional
/// second operand gives an int64 starting rank for each row; the result then has only the `count`
/// indices from that rank on.
struct Argsort {
  int64_t axis = 0;
  bool descending = false;
  Expr count = 0;
  /// If set, every starting rank is 0, and ties may come in any order. A CPU breaks them as
  /// PyTorch's `topk` does. That depends on the row's length, so the second operand then says how
  /// many elements at the end of each row are only padding, which must sort last.
  bool is_top_k = false;

  static constexpr std::string_view name = "argsort";
  static auto fields() {
    return std::tuple{Field{"axis", &Argsort::axis}, Field{"descending", &Argsort::descending},
                      Field{"count", &Argsort::count}, Field{"top_k", &Argsort::is_top_k}};
  }
  bool operator==(const Argsort&) const = default;

  TensorType infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Array& out) const;

  /// Only the runtime breaks the ties of `topk` as PyTorch does.
  bool is_foldable() const { return !is_top_k; }

  /// Whether the key `a` goes strictly before `b`.
  Expr precedes(const Expr& a, const Expr& b) const;
  /// The ranks that are wanted of a row.
  Range wanted(const Tensors& in, const Index& row) const;
};

/// (base, int64 offsets, updates): the base with each update put at its row-major offset, or
/// combined with what is there. Updates go in row-major order; an offset outside is skipped.
struct Scatter {
  enum Operand : uint8_t { kBase, kOffsets, kUpdates };

  std::optional<Combiner> combiner = std::nullopt;
  /// Updates that differ along one of these axes never hit the same element, so they may run in
  /// parallel.
  Ints parallel_axes = {};

  /// Makes a Scatter, deriving `parallel_axes` from the formula of `offsets`.
  static Scatter at(const Shape& base, const Tensor& offsets,
                    std::optional<Combiner> combiner = std::nullopt);

  static constexpr std::string_view name = "scatter";
  static auto fields() {
    return std::tuple{Field{"combiner", &Scatter::combiner},
                      Field{"parallel_axes", &Scatter::parallel_axes}};
  }
  bool operator==(const Scatter&) const = default;
  static constexpr bool updates_base = true;

  TensorType infer(Operands& in) const;
  static Access access(int64_t operand) { return operand == kBase ? Access::Stored : Access::Once; }
  static Cost cost(const Tensors& in);
  /// `out` holds the base on entry.
  void write(Writer& w, const Tensors& in, const Array& out) const;
  /// Applies, in order, the updates whose coordinates along `axes` are `position`.
  void write_in_order(Writer& w, const Tensors& in, const Array& out, const Ints& axes,
                      const Index& position) const;
};

}  // namespace flambeau
