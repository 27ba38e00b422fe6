#include "passes/quantise/schemes.h"

#include <fnmatch.h>

#include <set>

namespace flambeau {
namespace {

struct Scheme {
  std::string_view name, activations, weights;
};

/// A name may have several rows, the fastest first. Its last suits any target.
constexpr auto kSchemes = std::to_array<Scheme>({
    {"int16", "i16x2", "i16x2"},
    {"int8", "i16x2", "i8_as_i16x2"},
    {"int4", "i16x2", "i4_as_i16x2"},
    {"w8a8", "i8x8", "i8x8"},
    {"w8a8", "u8x4", "i8x4"},
    {"w8a8", "u8x4", "i8x4_small_pairs"},
    {"w8a8", "i8x4", "i8x4"},
});

FormatPair formats_of(const Scheme& scheme) {
  return {&number_format(scheme.activations), &number_format(scheme.weights)};
}

const DotInstruction* instruction_for(const FormatPair& formats, const Target& target) {
  const auto [left, right] = formats;
  return left->element && right->element
             ? target.find_dot({*left->element, *right->element, right->form})
             : nullptr;
}

// Names such as "layers[0]" would not match themselves as patterns.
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

std::vector<std::string_view> quantisation_names() {
  std::vector<std::string_view> names = mapped(kSchemes, [](const Scheme& s) { return s.name; });
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

FormatPair formats_for(std::string_view quantize, std::span<const Target> targets) {
  const Scheme* best = nullptr;
  int64_t most = 0;
  for (const Scheme& scheme : kSchemes) {
    if (scheme.name != quantize) continue;
    const int64_t served = std::ranges::count_if(targets, [&](const Target& t) {
      return instruction_for(formats_of(scheme), t) != nullptr;
    });
    if (served > most || most == 0) best = &scheme;
    most = std::max(most, served);
  }
  if (best != nullptr) return formats_of(*best);
  throw UnsupportedError(
      cat("unknown quantisation '", quantize, "': use one of ", join(quantisation_names())));
}

double cost_of_product(const FormatPair& formats, const Target& target) {
  const DotInstruction* instruction = instruction_for(formats, target);
  if (instruction == nullptr) return 2;
  // An instruction that only multiplies needs others to add up its products.
  const double steps = instruction->gives == DotInstruction::kNewSum     ? 1.1
                       : instruction->gives == DotInstruction::kProducts ? 1.4
                                                                         : 2.2;
  return steps / static_cast<double>(formats.weights->interleave);
}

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
