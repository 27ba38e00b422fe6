// The fast Fourier transform of short columns. frontend/aten/support/fourier.cc builds every other
// length from it.
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// (real [outer, n, inner], imaginary [outer, n, inner], roots [2, n]) to [2, outer, kept, inner]:
/// the two parts of the first `kept` frequencies along the middle axis. Root j is exp(-2 pi i j /
/// n).
struct Fft {
  enum Operand : uint8_t { kReal, kImaginary, kRoots };
  static constexpr std::array<int64_t, 7> kRadices{4, 2, 3, 5, 7, 11, 13};

  /// Their product is n. With none, n is any power of two.
  Ints radices = {};
  Expr kept = 0;

  static constexpr std::string_view name = "fft";
  static auto fields() {
    return std::tuple{Field{"radices", &Fft::radices}, Field{"kept", &Fft::kept}};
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
