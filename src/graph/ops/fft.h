// The fast Fourier transform of short columns. frontend/aten/support/fourier.cc builds every other
// length from it.
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// (real [outer, n, inner], imaginary [outer, n, inner], roots [2, n]) to [2, outer, kept, inner]:
/// the real and imaginary parts of the first `kept` frequencies along the middle axis.
/// Root j is exp(-2 pi i j / n).
struct Fft {
  enum Operand : uint8_t { kReal, kImaginary, kRoots };
  static constexpr std::array<int64_t, 7> kRadices{4, 2, 3, 5, 7, 11, 13};

  /// n must be a product of these. Each in turn is used as often as it divides the rest of n.
  Ints radices = {};
  Expr kept = 0;
  /// If set, the two operands are the even and the odd points of a real signal, which halves the
  /// work. The result and the roots are then those of 2 n points.
  bool paired = false;
  /// Whether the last two axes of the result are swapped.
  bool transposed = false;

  static constexpr std::string_view name = "fft";
  static auto fields() {
    return std::tuple{Field{"radices", &Fft::radices}, Field{"kept", &Fft::kept},
                      Field{"paired", &Fft::paired}, Field{"transposed", &Fft::transposed}};
  }
  bool operator==(const Fft&) const = default;

  TensorType infer(Operands& in) const;
  static Access access(int64_t operand) {
    return operand == kRoots ? Access::Stored : Access::Once;
  }
  static Cost cost(const Tensors& in);
  void write(Writer& w, const Tensors& in, const Array& out) const;
};

}  // namespace flambeau
