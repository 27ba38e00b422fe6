#include "passes/module_patterns.h"

#include <fnmatch.h>

#include <set>

namespace flambeau {
namespace {

// Literal matches are tried too, because a name such as "layers[0]" does not match itself as a
// glob.
bool matches(const std::string& pattern, const std::string& module) {
  return module == pattern || module.starts_with(pattern + ".") ||
         fnmatch(pattern.c_str(), module.c_str(), 0) == 0 ||
         fnmatch((pattern + ".*").c_str(), module.c_str(), 0) == 0;
}

void collect_modules(const Function& function, std::set<std::string>& names) {
  for (const Node& node : function.nodes) {
    if (node.origin) names.insert(node.origin->module);
    for (const Function& region : node.regions) collect_modules(region, names);
  }
}

}  // namespace

bool ModulePatterns::has(const Node& node) const {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return node.origin && matches(pattern, node.origin->module);
  });
}

void ModulePatterns::require_used(std::span<const Module> modules) const {
  constexpr int64_t kMostShown = 5;
  if (patterns.empty()) return;
  std::set<std::string> found;
  for (const Module& module : modules) collect_modules(module.main, found);
  std::vector<std::string> names(found.begin(), found.end());
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(names, std::bind_front(matches, pattern))) continue;
    std::erase(names, "");
    const std::string some = join(part(names, 0, std::min(std::ssize(names), kMostShown)));
    throw InputError(cat("the pattern '", pattern, "' of `keep` matches no module; ",
                         names.empty() ? "the program names none" : "some names are " + some));
  }
}

}  // namespace flambeau
