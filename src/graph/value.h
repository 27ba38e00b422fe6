// The tensors that flow between the nodes of a graph.
#pragma once

#include <iosfwd>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "expr/traverse.h"
#include "loops/tensor.h"

namespace flambeau {

struct TensorType {
  DType dtype;
  Shape shape;

  bool operator==(const TensorType&) const = default;
  int64_t rank() const { return std::ssize(shape); }
  Expr bytes() const { return element_count(shape) * size_of(dtype); }
  int64_t likely_bytes() const { return guess(bytes()); }

  /// The same memory as a real tensor with a last axis of two, and the reverse of that.
  TensorType as_real() const { return {real_type(dtype), joined(shape, {2})}; }
  TensorType as_complex() const { return {complex_type(dtype), without(shape, rank() - 1)}; }
};

using Types = std::vector<TensorType>;

/// "f32[n, 4]"
std::ostream& operator<<(std::ostream& out, const TensorType& type);

/// A tensor that is defined once, by a node or as a parameter or constant. Its formula is a load
/// from its own buffer, so any formula built from values shows which values it reads.
class Value : public Tensor {
 public:
  explicit Value(const TensorType& type) : Value(buffer("v", type.dtype, type.shape)) {}
  explicit Value(const Expr& memory) : Tensor(indexed(memory, memory.args())) {}

  /// The value that `tensor` reads whole and unchanged, if that is all it does.
  static std::optional<Value> behind(const Tensor& tensor);

  const Expr& memory() const { return element().arg(0); }
  TensorType type() const { return {dtype(), shape()}; }
  bool operator==(const Value& other) const { return memory() == other.memory(); }
};

using Values = std::vector<Value>;

}  // namespace flambeau

template <>
struct std::hash<flambeau::Value> {
  size_t operator()(const flambeau::Value& value) const noexcept { return value.memory()->hash; }
};

namespace flambeau {

using ValueSet = std::unordered_set<Value>;
template <class T>
using ByValue = std::unordered_map<Value, T>;

inline Types types_of(const Values& values) {
  return mapped(values, [](const Value& value) { return value.type(); });
}

}  // namespace flambeau
