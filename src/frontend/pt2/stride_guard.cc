#include "frontend/pt2/stride_guard.h"

#include <algorithm>
#include <utility>

namespace flambeau {

StrideGuard::Family StrideGuard::input() {
  const Family family = result({});
  families_[family].varies = true;
  return family;
}

StrideGuard::Family StrideGuard::result(const std::vector<Family>& sources) {
  const auto family = static_cast<Family>(families_.size());
  const bool any_varies = std::ranges::any_of(sources, [&](Family each) { return varies(each); });
  families_.push_back({.sources = sources, .varies = any_varies, .root = family});
  return family;
}

StrideGuard::Family StrideGuard::view_or_copy(Family source, bool is_normalised,
                                              const Expr& as_recorded) {
  const Family family = is_normalised ? result({}) : result({source});
  const Family root = families_[family].root = families_[source].root;
  families_[root].deciders.push_back(source);
  families_[root].conditions.push_back(as_recorded);
  return family;
}

void StrideGuard::note_write(Family family) {
  Facts& root = families_[families_[family].root];
  if (root.last_write.family != family) root.last_write_by_another = root.last_write;
  root.last_write = {family, std::ssize(families_)};
}

void StrideGuard::note_read(Family family, Builder& b) {
  Facts& root = families_[families_[family].root];
  const Write& write =
      root.last_write.family != family ? root.last_write : root.last_write_by_another;
  if (family >= write.families_before) return;
  for (const Family decider : std::exchange(root.deciders, {})) pin(decider);
  for (const Expr& condition : std::exchange(root.conditions, {})) {
    b.assume(condition,
             "expected sizes that give the memory layout of the export's example, since a write "
             "goes through what may be a view or a copy");
  }
}

void StrideGuard::pin(Family family) {
  for (std::vector pending{family}; !pending.empty();) {
    Facts& facts = families_[pending.back()];
    pending.pop_back();
    if (std::exchange(facts.is_pinned, true)) continue;
    pending.insert(pending.end(), facts.sources.begin(), facts.sources.end());
  }
}

}  // namespace flambeau
