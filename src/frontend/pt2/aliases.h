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
  Value current;  ///< Read it through `value` if `source` may be set.
  /// How PyTorch laid the value out. Null if that is row-major.
  const pt2::TensorMeta* meta = nullptr;
  bool written = false;
  /// Set if this is a reinterpreting view of another tensor's memory.
  std::shared_ptr<ViewSource> source = nullptr;
  /// Whether PyTorch holds it as a lazy conjugate.
  bool is_lazy = false;

  /// The current value, updated with any writes to `source` since the last call.
  const Value& value(Builder& b);
};

/// One of PyTorch's tensors.
class Alias {
 public:
  /// A tensor that covers all of `storage`.
  explicit Alias(std::shared_ptr<Storage> storage);
  /// A tensor that covers all of a new storage.
  explicit Alias(const Value& value, const pt2::TensorMeta* meta = nullptr)
      : Alias(std::make_shared<Storage>(value, meta)) {}

  /// The view that `formula` describes, as a read of `source`, which is this tensor's value.
  /// Nullopt if the formula is not a plain read.
  std::optional<Alias> view(const Tensor& formula, const Value& source) const;

  /// A reinterpreting view, whose current value is `shown`.
  Alias view(Builder& b, const Reinterpretation& reinterpretation, const Value& shown,
             const pt2::TensorMeta* meta);

  Value read(Builder& b);
  /// Caches `value` as the result of `read`, until the storage changes.
  void remember(const Value& value);
  void write(Builder& b, const Tensor& value);
  const std::shared_ptr<Storage>& storage() const { return storage_; }
  /// A view starts in the stride class of its source.
  StrideGuard::StrideClass stride_class() const { return stride_class_; }
  void set_stride_class(StrideGuard::StrideClass stride_class) { stride_class_ = stride_class; }
  const Shape& shape() const { return shape_; }
  /// The index of this tensor's first element in the storage's value.
  Index origin() const {
    return mapped(position_,
                  [&](const Expr& i) { return Tensor(shape_, i)(Index(shape_.size())); });
  }

 private:
  Tensor over(const Value& base) const { return {shape_, base(position_)}; }

  std::shared_ptr<Storage> storage_;
  Shape shape_;
  Index position_;  ///< The index into the storage's value, in terms of this tensor's coordinates.
  StrideGuard::StrideClass stride_class_ = StrideGuard::kNone;
  /// The last value read, and the storage's value at that time.
  std::optional<std::pair<Value, Value>> cached_;
};

struct ViewSource {
  Alias alias;
  Reinterpretation reinterpretation;
  Value seen;  ///< The alias's value when the view was last computed.
};

/// The strides in the export's example. An axis of size one gets zero, as its stride means nothing.
std::vector<double> example_strides(const pt2::TensorMeta& meta);

/// For a result with the elements of `source` in the same row-major order: whether they also have
/// the same addresses on the same device, going by the example's sizes.
bool same_addresses(const pt2::TensorMeta& source, const pt2::TensorMeta& result);

}  // namespace flambeau
