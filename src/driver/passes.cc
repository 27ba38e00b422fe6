// Which passes run, and in what order: lists that simplify and quantise, and one for each kind of
// target.
#include "passes/passes.h"

#include "driver/pipeline.h"

namespace flambeau {
namespace {

/// An OpenCL device may accept as few as 128 arguments, and each operand may add a size argument.
constexpr int64_t kMostGpuOperands = 60;

/// A precision level permits rounding, but does not require it: a target that would gain nothing
/// computes in full precision.
const NumberFormat* format_for(Precision::Level level, const Target& target) {
  using enum Precision::Level;
  if (level == Medium && target.is_gpu()) return &number_format("bf16");
  if (level == Medium &&
      (target.has_amx() || target.find_dot({DType::BF16, DType::BF16}) != nullptr)) {
    return &number_format("bf16x2");
  }
  if (level == High && target.has_amx()) return &number_format("bf16x2_split");
  return &number_format(level == High && target.backend == Backend::Cuda ? "tf32" : "full");
}

struct Pass {
  std::string_view name;
  std::function<Module(Module)> run;

  template <class Function, class... Settings>
  Pass(std::string_view called, Function function, const Settings&... settings)
      : name(called),
        run([=](Module module) { return function(std::move(module), settings...); }) {}
};
using Passes = std::vector<Pass>;

// clang-format off
Passes simplifying(const ModulePatterns& keep, const ModulePatterns& apart) {
  return {
      {"lower_complex", lower_complex},
      {"cse_and_dce", cse_and_dce},
      {"find_dequantise", find_dequantise, keep},
      {"defer_widening", defer_widening},
      {"fold_constants", fold_constants},
      {"move_slices_upstream", move_slices_upstream},
      {"fold_constants", fold_constants},
      {"merge_projections", merge_projections, apart},
      {"fold_constants", fold_constants},
      {"fold_batch_norms", fold_batch_norms},
      {"fold_constants", fold_constants},
  };
}

Passes quantising(const QuantisePlan& plan) {
  return {
      {"quantise_weights", quantise_weights, plan},
      {"lower_quantised", lower_quantised, plan},
      {"fold_constants", fold_constants},
  };
}

Passes lower_for_cpu(const ContractionPlan& contractions) {
  return {
      {"find_attention", find_attention},
      {"split_group_norms", split_group_norms},
      {"split_windows", split_windows},
      {"fold_constants", fold_constants},
      {"lower_contractions", lower_contractions, contractions},
      {"fold_constants", fold_constants},
      {"share_packed_weights", share_packed_weights},
      {"fold_query_heads", fold_query_heads},
      {"split_keys", split_keys},
      {"round_attention", round_attention, contractions},
      {"lower_sorts", lower_sorts},
      {"split_reductions", split_reductions, Workers::Cores},
      {"hoist_checks", hoist_checks},
      {"own_results", own_results},
      {"fuse", fuse, INT64_MAX},
      {"choose_layouts", choose_layouts},
      {"fuse_quantisers", fuse_quantisers},
      {"fuse_conversions", fuse_conversions},
  };
}

Passes lower_for_gpu(const ContractionPlan& contractions, const Target& target) {
  return {
      {"find_attention", find_attention},
      {"lower_contractions", lower_contractions, contractions},
      {"fold_constants", fold_constants},
      {"share_packed_weights", share_packed_weights},
      {"use_cublas", use_cublas, target.backend},
      {"fold_query_heads", fold_query_heads},
      {"split_keys", split_keys},
      {"split_reductions", split_reductions, Workers::Blocks},
      {"hoist_checks", hoist_checks},
      {"own_results", own_results},
      {"limit_operands", limit_operands, kMostGpuOperands},
      {"fuse", fuse, kMostGpuOperands},
      {"choose_layouts", choose_layouts},
      {"defer_checks", defer_checks},
  };
}
// clang-format on

// Variants share their weights, so the passes are set up for the first (most capable) target, and
// the others emulate what they lack. Only the integer formats are chosen over all the targets.
Passes passes_for(const CompileOptions& options) {
  const Target& target = options.targets.at(0);
  const QuantisePlan plan = quantise_plan(options);
  const Passes common = joined(simplifying(plan.keep, plan.keep), quantising(plan));
  if (options.reference) {
    // The reference optimises nothing, but it must round the same weights in the same way.
    const Passes plain{{"lower_complex", lower_complex}, {"cse_and_dce", cse_and_dce}};
    return joined(options.quantize ? common : plain,
                  {{"own_results", own_results}, {"fuse_nothing", fuse_nothing}});
  }
  const ContractionPlan contractions{!target.is_gpu(), format_for(options.precision.matmul, target),
                                     format_for(options.precision.conv, target),
                                     options.prefer == Prefer::Size, target.has_amx()};
  return joined(
      common, target.is_gpu() ? lower_for_gpu(contractions, target) : lower_for_cpu(contractions));
}

Module run(Module module, const Passes& passes, const Progress& progress) {
  verify(module);
  for (const Pass& pass : passes) {
    progress("optimising");
    module = pass.run(std::move(module));
  }
  verify(module);
  return module;
}

}  // namespace

QuantisePlan quantise_plan(const CompileOptions& options) {
  QuantisePlan plan{.keep = {options.keep},
                    .bytes = formats_for(Quantisation::W8A8, options.targets)};
  if (options.quantize) plan.formats = formats_for(*options.quantize, options.targets);
  if (!options.reference && !options.targets.at(0).is_gpu()) plan.processor = options.targets[0];
  return plan;
}

Module simplify(Module module, const CompileOptions& options, const ModulePatterns& apart) {
  return run(std::move(module), simplifying({options.keep}, apart), options.progress);
}

Module optimise(Module module, const CompileOptions& options, std::string_view last) {
  Passes passes = passes_for(options);
  if (!last.empty()) {
    const auto found = std::ranges::find(passes.rbegin(), passes.rend(), last, &Pass::name);
    if (found == passes.rend()) {
      throw InputError(cat("no pass is called '", last, "'; these run: ",
                           join(passes, ", ", [](const Pass& pass) { return pass.name; })));
    }
    passes.erase(found.base(), passes.end());
  }
  return run(std::move(module), passes, options.progress);
}

}  // namespace flambeau
