#include "graph/value.h"

#include "base/text.h"

namespace flambeau {

std::ostream& operator<<(std::ostream& out, const TensorType& type) {
  return out << type.dtype << "[" << join(type.shape) << "]";
}

std::optional<Value> Value::behind(const Tensor& tensor) {
  if (tensor.element().kind() != Kind::Load) return std::nullopt;
  const Value value(tensor.element().arg(0));
  const bool same = value.shape() == tensor.shape() && value.element() == tensor.element();
  return same ? std::optional(value) : std::nullopt;
}

}  // namespace flambeau
