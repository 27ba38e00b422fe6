// Finds the inputs whose strides decide what a program means, so that each call can check them.
//
// In PyTorch a result takes its operands' order of strides, and strides decide whether `reshape` or
// `contiguous` gives a view or a copy. That shows when one side is written and the other then read.
// It also shows to any operator that looks at memory as it lies, such as `as_strided`.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/builder.h"

namespace flambeau {

class StrideGuard {
 public:
  /// Stands for tensors that share memory whatever the inputs' strides are: one, and its sure
  /// views.
  using StrideClass = int;
  static constexpr StrideClass kNone = -1;

  /// Memory whose strides are the caller's.
  StrideClass input();
  /// New memory, whose strides follow from those of `sources`.
  StrideClass result(const std::vector<StrideClass>& sources);
  /// What is a view of `source` with some strides, and a copy with others. `is_normalised` says
  /// that it has the same strides either way.
  /// `as_recorded` says for which sizes the recorded strides choose as in the example.
  StrideClass view_or_copy(StrideClass source, bool is_normalised, const Expr& as_recorded);

  void note_write(StrideClass stride_class);
  /// Asserts in `b` what this read needs of the sizes.
  void note_read(StrideClass stride_class, Builder& b);
  /// Says that the stride class must have the strides that the export recorded.
  void pin(StrideClass stride_class);
  bool is_pinned(StrideClass stride_class) const { return stride_classes_[stride_class].is_pinned; }

  /// Whether any input's strides can change the stride class's.
  bool varies(StrideClass stride_class) const { return stride_classes_[stride_class].varies; }

 private:
  struct Write {
    StrideClass stride_class = kNone;
    int64_t stride_classes_before =
        0;  ///< How many there were. Only those can have missed or seen it.
  };
  struct Facts {
    std::vector<StrideClass> sources;
    bool varies = false, is_pinned = false;
    StrideClass root = kNone;  ///< The oldest that it may share memory with.
    // These are kept at the root, for all that may share its memory.
    Exprs conditions = {};
    std::vector<StrideClass> deciders =
        {};  ///< Those whose strides chose between a view and a copy.
    Write last_write = {}, last_write_by_another = {};
  };

  std::vector<Facts> stride_classes_;
};

}  // namespace flambeau
