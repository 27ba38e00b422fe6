#include "driver/pipeline.h"

#include "codegen/gpu.h"
#include "codegen/native.h"
#include "driver/artifact_writer.h"
#include "driver/precision.h"
#include "frontend/pt2/import.h"
#include "passes/passes.h"
#include "schedule/schedule.h"

namespace flambeau {
namespace {

/// An OpenCL device need take only 128 arguments, and each operand may bring a size of its own.
constexpr int64_t kMostGpuOperands = 60;

/// A level is an allowance: a target that gains nothing from it computes in full.
const NumberFormat* format_for(Precision::Level level, const Target& target) {
  using enum Precision::Level;
  if (level == Medium && target.is_gpu()) return &number_format("bf16");
  if (level == Medium && target.find_dot({DType::BF16, DType::BF16}) != nullptr) {
    return &number_format("bf16x2");
  }
  return &number_format(level == High && target.backend == Backend::Cuda ? "tf32" : "full");
}

Scheduler scheduler_for(const Target& target, const CompileOptions& options) {
  if (options.reference) return reference_schedule;
  return [&](const Function& body) {
    Knobs knobs = options.tuning.knobs_for(target, print(body));
    return schedule_for(body, target, knobs);
  };
}

}  // namespace

Module read_module(const std::filesystem::path& path) {
  const Bytes file = map_file(path);
  try {
    return looks_like_text_ir(file.view) ? parse_module(file.view) : import_archive(file);
  } catch (const FormatError& error) {
    throw FormatError(cat(path.string(), ": ", error.what()));
  }
}

Module optimise(Module module, const CompileOptions& options) {
  // Variants share their weights, so the most capable one decides, and the others imitate it.
  const Target& target = options.targets.at(0);
  const Precision precision = Precision::parse(options.precision);
  if (options.prefer != "speed" && options.prefer != "size") {
    throw InputError(cat("expected prefer to be speed or size, got '", options.prefer, "'"));
  }
  options.progress("optimising");
  verify(module);
  module = cse_and_dce(lower_complex(std::move(module)));
  const ModulePatterns keep{options.keep};
  const bool quantises = !options.quantize.empty();
  if (options.reference && !quantises) return fuse_nothing(own_results(std::move(module)));
  module = lower_integer_layers(std::move(module),
                                {formats_for("w8a8", options.targets), quantises, keep});
  module = move_slices_upstream(fold_constants(defer_widening(std::move(module))));
  module = fold_constants(merge_projections(fold_constants(std::move(module)), keep));
  module = fold_constants(fold_batch_norms(std::move(module)));
  if (quantises) {
    const FormatPair formats = formats_for(options.quantize, options.targets);
    const bool has_winograd = !options.reference && !target.is_gpu();
    const QuantisePlan plan{formats, keep, has_winograd ? cost_of_product(formats, target) : 0};
    module = fold_constants(quantise_weights(std::move(module), plan));
  }
  // The reference must round the same weights in the same way.
  if (options.reference) return fuse_nothing(own_results(std::move(module)));
  options.progress("optimising");
  module = find_attention(std::move(module));
  if (!target.is_gpu()) module = split_group_norms(std::move(module));
  module = lower_contractions(std::move(module),
                              {target.is_gpu(), format_for(precision.matmul, target),
                               format_for(precision.conv, target), options.prefer == "size"});
  module = share_packed_weights(fold_constants(std::move(module)));
  if (target.backend == Backend::Cuda) module = use_cublas(std::move(module));
  module = split_keys(std::move(module));
  if (!target.is_gpu()) module = lower_sorts(std::move(module));
  module = split_reductions(std::move(module), target.is_gpu());
  options.progress("fusing");
  module = own_results(hoist_checks(std::move(module)));
  module = target.is_gpu()
               ? fuse(limit_operands(std::move(module), kMostGpuOperands), kMostGpuOperands)
               : fuse(std::move(module));
  module = choose_layouts(std::move(module));
  module = target.is_gpu() ? defer_checks(std::move(module))
                           : fuse_quantisers(std::move(module));
  verify(module);
  return module;
}

Module fuse_initialiser(Module initialiser) {
  return fuse(own_results(lower_contractions(std::move(initialiser))));
}

void compile(Module module, const CompileOptions& options, OutputFile& file) {
  std::vector<Module> modules;
  modules.push_back(std::move(module));
  compile(std::move(modules), options, file);
}

void compile(std::vector<Module> modules, const CompileOptions& options, OutputFile& file) {
  ModulePatterns{options.keep}.require_used(modules);
  if (modules.size() > 1 && !options.targets.at(0).is_gpu()) find_tied_weights(modules);
  for (Module& module : modules) module = optimise(std::move(module), options);
  write_artifact(modules, options, file);
}

void write_artifact(std::span<const Module> modules, const CompileOptions& options,
                    OutputFile& file) {
  ArtifactWriter writer(modules, file, options.precision, options.progress);
  for (const Target& target : options.targets) {
    writer.add_variant(target, scheduler_for(target, options), options.objects);
  }
  writer.add_weights();
  for (const auto& [name, data] : options.assets) writer.add_asset(name, data);
  if (options.generation) writer.set_generation(*options.generation);
  writer.finish();
}

std::string listing(Module module, const CompileOptions& options, Stage stage) {
  if (stage == Stage::Imported) return print(module);
  module = optimise(std::move(module), options);
  if (stage == Stage::Graph) return print(module);
  const Target& target = options.targets.at(0);
  KernelSet kernels;
  assemble(module, SharedValues({&module, 1}), scheduler_for(target, options), kernels);
  if (stage == Stage::Loops) {
    return join(kernels.all(), "\n", [](const Kernel& kernel) { return print(kernel); });
  }
  if (stage == Stage::Source && target.is_gpu()) return gpu_source(kernels.all(), target);
  if (stage == Stage::Assembly && target.backend == Backend::Cuda) {
    return ptx_listing(kernels.all(), target);
  }
  if (stage == Stage::Source || target.is_gpu()) {
    throw UnsupportedError(cat("code for ", target.name,
                               " has no such stage: a CPU's has llvm and asm, cuda's source and "
                               "asm, and opencl's source"));
  }
  return (stage == Stage::Llvm ? llvm_listing : assembly_listing)(kernels.all(), target);
}

}  // namespace flambeau
