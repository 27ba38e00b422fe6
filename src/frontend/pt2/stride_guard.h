// Finds the inputs whose strides affect a program's results, so that each call can check them.
//
// In PyTorch a result inherits its operands' stride order, and strides decide whether `reshape` or
// `contiguous` returns a view or a copy. That matters if one of the two tensors is written and the
// other is then read. Strides also matter to operators that read raw storage, such as `as_strided`.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/builder.h"

namespace flambeau {

class StrideGuard {
 public:
  /// Identifies tensors that share memory whatever the inputs' strides are: one tensor, and those
  /// that are always views of it.
  using StrideClass = int;
  static constexpr StrideClass kNone = -1;

  /// Memory whose strides are the caller's.
  StrideClass input();
  /// New memory, whose strides follow from those of `sources`.
  StrideClass result(const std::vector<StrideClass>& sources);
  /// A tensor that is a view of `source` for some strides, and a copy for others. `is_normalised`
  /// says that its own strides are the same either way. `as_recorded` is the condition on sizes
  /// under which the recorded strides make the same choice as in the example.
  StrideClass view_or_copy(StrideClass source, bool is_normalised, const Expr& as_recorded);

  void note_write(StrideClass stride_class);
  /// Records a read, and asserts in `b` any conditions on sizes that its result depends on.
  void note_read(StrideClass stride_class, Builder& b);
  /// Says that the stride class must have the strides that the export recorded.
  void pin(StrideClass stride_class);
  bool is_pinned(StrideClass stride_class) const { return stride_classes_[stride_class].is_pinned; }

  /// Whether the strides of the class depend on those of any input.
  bool varies(StrideClass stride_class) const { return stride_classes_[stride_class].varies; }

 private:
  struct Write {
    StrideClass stride_class = kNone;
    /// The number of classes at the time of the write. Only those can be affected by it.
    int64_t stride_classes_before = 0;
  };
  struct Facts {
    std::vector<StrideClass> sources;
    bool varies = false, is_pinned = false;
    StrideClass root = kNone;  ///< The oldest class that this one may share memory with.
    // These are kept at the root, for all the classes that may share its memory.
    Exprs conditions = {};
    /// The classes whose strides chose between a view and a copy.
    std::vector<StrideClass> deciders = {};
    Write last_write = {}, last_write_by_another = {};
  };

  std::vector<Facts> stride_classes_;
};

}  // namespace flambeau
