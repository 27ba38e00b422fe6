#include "frontend/pt2/stride_guard.h"

#include <algorithm>
#include <utility>

namespace flambeau {

StrideGuard::StrideClass StrideGuard::input() {
  const StrideClass stride_class = result({});
  stride_classes_[stride_class].varies = true;
  return stride_class;
}

StrideGuard::StrideClass StrideGuard::result(const std::vector<StrideClass>& sources) {
  const auto stride_class = static_cast<StrideClass>(stride_classes_.size());
  const bool any_varies =
      std::ranges::any_of(sources, [&](StrideClass each) { return varies(each); });
  stride_classes_.push_back({.sources = sources, .varies = any_varies, .root = stride_class});
  return stride_class;
}

StrideGuard::StrideClass StrideGuard::view_or_copy(StrideClass source, bool is_normalised,
                                                   const Expr& as_recorded) {
  const StrideClass stride_class = is_normalised ? result({}) : result({source});
  const StrideClass root = stride_classes_[stride_class].root = stride_classes_[source].root;
  stride_classes_[root].deciders.push_back(source);
  stride_classes_[root].conditions.push_back(as_recorded);
  return stride_class;
}

void StrideGuard::note_write(StrideClass stride_class) {
  Facts& root = stride_classes_[stride_classes_[stride_class].root];
  if (root.last_write.stride_class != stride_class) root.last_write_by_another = root.last_write;
  root.last_write = {stride_class, std::ssize(stride_classes_)};
}

void StrideGuard::note_read(StrideClass stride_class, Builder& b) {
  Facts& root = stride_classes_[stride_classes_[stride_class].root];
  const Write& write =
      root.last_write.stride_class != stride_class ? root.last_write : root.last_write_by_another;
  if (stride_class >= write.stride_classes_before) return;
  for (const StrideClass decider : std::exchange(root.deciders, {})) pin(decider);
  for (const Expr& condition : std::exchange(root.conditions, {})) {
    b.assume(condition,
             "expected sizes that give the memory layout of the export's example, since a write "
             "goes through what may be a view or a copy");
  }
}

void StrideGuard::pin(StrideClass stride_class) {
  for (std::vector pending{stride_class}; !pending.empty();) {
    Facts& facts = stride_classes_[pending.back()];
    pending.pop_back();
    if (std::exchange(facts.is_pinned, true)) continue;
    pending.insert(pending.end(), facts.sources.begin(), facts.sources.end());
  }
}

}  // namespace flambeau
