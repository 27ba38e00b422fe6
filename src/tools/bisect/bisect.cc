// To look at a value, a build makes it an output. That stops passes from fusing or rewriting it
// away, and so may hide a bug in those passes. A build therefore exposes only the values from some
// position on; the nodes before that position are optimised as usual.
#include "tools/bisect/bisect.h"

#include "driver/options.h"
#include "graph/calls.h"
#include "passes/passes.h"
#include "tools/bisect/compare.h"

namespace flambeau {
namespace {

double usual_tolerance(const Probes& probes, const CompileOptions& options) {
  // A change in the last bit can move an activation to the next of only 256 levels, and the later
  // layers then round differently too.
  if (options.quantize == Quantisation::W8A8 || options.quantize == Quantisation::W4A8) return 0.25;
  const Precision& precision = options.precision;
  const bool is_narrow =
      std::max(precision.matmul, precision.conv) > Precision::Level::Highest || options.quantize ||
      std::ranges::any_of(probes, [](const Probe& probe) { return is_half(probe.value.dtype()); });
  return is_narrow ? 5e-2 : 1e-3;
}

/// The results of one call, at the chosen probes.
std::vector<OutputTensor> observe(Module module, const Probes& probes, const Ints& chosen,
                                  const Verification& how) {
  Values& results = module.main.results;
  results = joined(mapped(chosen, [&](int64_t i) { return probes[i].value; }),
                   part(results, std::ssize(module.outputs)));
  module.outputs = mapped(chosen, [&](int64_t i) { return probes[i].name; });
  module.output_objects.clear();
  OutputFile file;
  how.compiler(std::move(module), how.options, file);
  how.options.progress(how.options.reference ? "running the reference" : "running");
  Session session(std::make_shared<const Model>(file.map(), how.threads));
  return how.workload(session);
}

Verification as_reference(const Verification& how) {
  Verification plain{how.options, how.workload};
  plain.options.reference = true;
  plain.options.targets = parse_targets("host");
  return plain;
}

class Search {
 public:
  Search(const Module& module, const Probes& probes, std::span<const TensorView> expected,
         const Verification& how)
      : module_(module),
        probes_(probes),
        expected_(expected),
        how_(how),
        tolerance_(how.tolerance.value_or(usual_tolerance(probes, how.options))) {}

  std::optional<Difference> first() const {
    if (std::optional<Difference> plain = exposing_from(0, how_)) return plain;
    std::optional<Difference> found = exposing_from(std::ssize(probes_), how_);
    if (!found) return found;
    // The fault appears only when some values are not exposed. Bisect for the fewest that must stay
    // hidden.
    for (int64_t good = 0, bad = std::ssize(probes_); bad - good > 1;) {
      const int64_t middle = (good + bad) / 2;
      const std::optional<Difference> here = exposing_from(middle, how_);
      (here ? bad : good) = middle;
      if (here) found = here;
    }
    return found;
  }

  /// The program's own results are always exposed.
  std::optional<Difference> exposing_from(int64_t start, const Verification& how) const {
    Ints chosen = sequence(0, std::ssize(probes_));
    std::erase_if(chosen, [&](int64_t i) {
      return i < start && !contains(module_.main.results, probes_[i].value);
    });
    const std::vector<OutputTensor> actual = observe(module_, probes_, chosen, how);
    for (size_t i = 0; i < chosen.size(); ++i) {
      const Probe& probe = probes_[chosen[i]];
      if (const auto details = compare(expected_[chosen[i]], actual[i].view(), tolerance_)) {
        return Difference{probe.name, probe.origin, *details};
      }
    }
    return std::nullopt;
  }

 private:
  const Module& module_;
  const Probes& probes_;
  std::span<const TensorView> expected_;
  const Verification& how_;
  double tolerance_;
};

}  // namespace

std::string describe(const Difference& difference) {
  const std::string& op = difference.origin.op;
  return cat(
      describe(difference.origin, cat("the first value that differs is ", difference.name,
                                      op.empty() ? "" : ", of ", op)),
      "\n  ", difference.details, "\n  ",
      difference.is_in_converter
          ? "the reference schedule differs too, so the operator's converter is at fault"
          : "the reference schedule gives what is expected, so a pass or a schedule is at fault");
}

ValueSet random_values(const Function& function) {
  ValueSet values;
  std::unordered_set<Expr> symbols;
  for (const Node& node : function.nodes) {
    if (draws_numbers(node) ||
        std::ranges::any_of(used_values(node),
                            [&](const Value& x) { return values.contains(x); }) ||
        std::ranges::any_of(mentioned_symbols(node),
                            [&](const Expr& s) { return symbols.contains(s); })) {
      values.insert(node.outputs.begin(), node.outputs.end());
      for (const Expr& symbol : bound_symbols(node.op)) symbols.insert(symbol);
    }
  }
  return values;
}

std::optional<Difference> first_difference(Module module, const Verification& how) {
  module = cse_and_dce(std::move(module));
  // A probe between a layer and its norm would change which weights are rounded.
  if (how.options.quantize) module = cse_and_dce(fold_batch_norms(fold_constants(module)));
  Probes probes;
  for (const Node& node : module.main.nodes) {
    if (node.is<Call>()) continue;  // Its results may be objects.
    for (const Value& value : node.outputs) {
      probes.push_back({cat(name_of(node.op), " ", probes.size()), value,
                        node.origin ? *node.origin : Origin()});
    }
  }
  const std::vector<OutputTensor> reference =
      observe(module, probes, sequence(0, std::ssize(probes)), as_reference(how));
  const auto expected = mapped(reference, [](const OutputTensor& each) { return each.view(); });
  return Search(module, probes, expected, how).first();
}

std::optional<Difference> first_difference(const Module& module, const Probes& probes,
                                           std::span<const TensorView> expected,
                                           const Verification& how) {
  const Search search(module, probes, expected, how);
  std::optional<Difference> found = search.first();
  if (!found) return found;
  const std::optional<Difference> in_reference = search.exposing_from(0, as_reference(how));
  found->is_in_converter = in_reference && in_reference->name == found->name;
  return found;
}

}  // namespace flambeau
