// Functionalisation, which removes mutation. PyTorch's tensors are views of storages that change;
// here each storage has a current value, and a write makes a new one.
#pragma once

#include "frontend/aten/args.h"
#include "frontend/pt2/program.h"
#include "frontend/pt2/stride_guard.h"
#include "graph/builder.h"

namespace flambeau {

struct ViewSource;

struct Storage {
  Value current;  ///< Use `value`, if it may have a source.
  /// How PyTorch laid the value out. Null if that is row-major.
  const pt2::TensorMeta* meta = nullptr;
  bool written = false;
  /// Set if it only shows another tensor's memory, through a reinterpretation.
  std::shared_ptr<ViewSource> source = nullptr;
  /// Whether PyTorch holds it as a conjugate that is yet to be computed.
  bool is_lazy = false;

  /// With any writes to its source since the last time.
  const Value& value(Builder& b);
};

/// One of PyTorch's tensors.
class Alias {
 public:
  /// The whole of a storage.
  explicit Alias(std::shared_ptr<Storage> storage);
  /// The whole of a new one.
  explicit Alias(const Value& value, const pt2::TensorMeta* meta = nullptr)
      : Alias(std::make_shared<Storage>(value, meta)) {}

  /// The view whose elements `formula` reads from `source`, which is this tensor's value. Nothing
  /// if the formula is not a plain read.
  std::optional<Alias> view(const Tensor& formula, const Value& source) const;

  /// The view through a reinterpretation, whose value is `shown` now.
  Alias view(Builder& b, const Reinterpretation& reinterpretation, const Value& shown,
             const pt2::TensorMeta* meta);

  Value read(Builder& b);
  /// Says that `value` is what a read would give now.
  void remember(const Value& value);
  void write(Builder& b, const Tensor& value);
  const std::shared_ptr<Storage>& storage() const { return storage_; }
  /// A view starts in the stride class of its source.
  StrideGuard::StrideClass stride_class() const { return stride_class_; }
  void set_stride_class(StrideGuard::StrideClass stride_class) { stride_class_ = stride_class; }
  const Shape& shape() const { return shape_; }
  /// Where in the storage's value its first element is.
  Index origin() const {
    return mapped(position_,
                  [&](const Expr& i) { return Tensor(shape_, i)(Index(shape_.size())); });
  }

 private:
  Tensor over(const Value& base) const { return {shape_, base(position_)}; }

  std::shared_ptr<Storage> storage_;
  Shape shape_;
  Index position_;  ///< In the storage's value, over this tensor's coordinates.
  StrideGuard::StrideClass stride_class_ = StrideGuard::kNone;
  /// The value of this tensor, and of the storage when it was read.
  std::optional<std::pair<Value, Value>> cached_;
};

struct ViewSource {
  Alias alias;
  Reinterpretation reinterpretation;
  Value seen;  ///< The alias's value when it was last shown.
};

/// With zero for an axis of one element, whose stride means nothing.
std::vector<double> example_strides(const pt2::TensorMeta& meta);

/// Whether a result that has the elements of `source` in the same row-major order has them at the
/// same addresses of the same device too, going by the example's sizes.
bool same_addresses(const pt2::TensorMeta& source, const pt2::TensorMeta& result);

}  // namespace flambeau
