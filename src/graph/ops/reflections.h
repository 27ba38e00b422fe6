// Factorisations by Householder reflections, with LAPACK's signs. Matrices are stored as in
// factorisations.h, but transposed, so that a column of the mathematics is a contiguous row here.
//
// Reflection k is I - tau v v^H. Before some position v is zero, and there it is 1. The rest of v
// is stored in row k of a matrix, in place of the elements that the reflection has zeroed. The taus
// are [batch, parts, 1, reflections]. A *band* is real [batch, 1, 2, n]: a diagonal, and then the
// diagonal beside it, whose last element is zero.
//
// The largest element of an operand should be near one, so that no square overflows.
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// A = Q R. It gives R, with Q's reflections in its other triangle, and their taus.
struct Qr {
  static constexpr std::string_view name = "qr";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Qr&) const = default;

  static Types infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Arrays& out);
};

/// A = Q T Q^H, for a Hermitian A of which one triangle is read. It gives Q's reflections, which
/// start one past the diagonal; their taus; and T, as a band.
struct Tridiagonalise {
  static constexpr std::string_view name = "tridiagonalise";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Tridiagonalise&) const = default;

  static Types infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Arrays& out);
};

/// A = Q B P^H, for an A that has no more columns than rows. It gives Q's reflections and their
/// taus; P's reflections, which start one past the diagonal, and their taus; and the upper
/// bidiagonal B, as a band.
struct Bidiagonalise {
  static constexpr std::string_view name = "bidiagonalise";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Bidiagonalise&) const = default;

  static Types infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Arrays& out);
};

/// (reflections, taus, X) to the product of the reflections times X.
struct Reflect {
  /// How far past the diagonal the reflections start.
  int64_t offset = 0;

  static constexpr std::string_view name = "reflect";
  static auto fields() { return std::tuple{Field{"offset", &Reflect::offset}}; }
  bool operator==(const Reflect&) const = default;

  TensorType infer(Operands& in) const;
  static Access access(int64_t operand) { return operand == 0 ? Access::Hot : Access::Once; }
  void write(Writer& w, const Tensors& in, const Array& out) const;
};

}  // namespace flambeau
