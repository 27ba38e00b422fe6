// The QR iteration, which finds the eigenvalues or the singular values of a band.
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// Diagonalises a float64 band (see reflections.h) by plane rotations. It gives one result, so that
/// a program pays only for those that it uses:
///   the values     [batch, 1, 1, n], in no order. A singular value may have the wrong sign
///   the vectors    [batch, 1, n, n], a row for each value. If the band is not symmetric, these are
///                  the right singular vectors or, with `left`, the left ones
/// The results match only because every variant finds the very same rotations, bit for bit.
struct Diagonalise {
  /// Whether the band is a symmetric tridiagonal matrix, or else an upper bidiagonal one.
  bool symmetric = false;
  bool vectors = false, left = false;

  static constexpr std::string_view name = "diagonalise";
  static auto fields() {
    return std::tuple{Field{"symmetric", &Diagonalise::symmetric},
                      Field{"vectors", &Diagonalise::vectors}, Field{"left", &Diagonalise::left}};
  }
  bool operator==(const Diagonalise&) const = default;

  TensorType infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Array& out) const;
};

}  // namespace flambeau
