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
  using Family = int;
  static constexpr Family kNone = -1;

  /// Memory whose strides are the caller's.
  Family input();
  /// New memory, whose strides follow from those of `sources`.
  Family result(const std::vector<Family>& sources);
  /// What is a view of `source` with some strides, and a copy with others. `is_normalised` says
  /// that it has the same strides either way.
  /// `as_recorded` says for which sizes the recorded strides choose as in the example.
  Family view_or_copy(Family source, bool is_normalised, const Expr& as_recorded);

  void note_write(Family family);
  /// Asserts in `b` what this read needs of the sizes.
  void note_read(Family family, Builder& b);
  /// Says that the family must have the strides that the export recorded.
  void pin(Family family);
  bool is_pinned(Family family) const { return families_[family].is_pinned; }

  /// Whether any input's strides can change the family's.
  bool varies(Family family) const { return families_[family].varies; }

 private:
  struct Write {
    Family family = kNone;
    int64_t families_before = 0;  ///< How many there were. Only those can have missed or seen it.
  };
  struct Facts {
    std::vector<Family> sources;
    bool varies = false, is_pinned = false;
    Family root = kNone;  ///< The oldest that it may share memory with.
    // These are kept at the root, for all that may share its memory.
    Exprs conditions = {};
    std::vector<Family> deciders = {};  ///< Those whose strides chose between a view and a copy.
    Write last_write = {}, last_write_by_another = {};
  };

  std::vector<Facts> families_;
};

}  // namespace flambeau
