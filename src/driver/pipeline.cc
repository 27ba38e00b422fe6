#include "driver/pipeline.h"

#include "codegen/native.h"
#include "driver/artifact_writer.h"
#include "driver/precision.h"
#include "importer/import.h"
#include "passes/passes.h"
#include "schedule/schedule.h"

namespace flambeau {
namespace {

/// Variants share their weights, so the most capable one decides, and the others imitate it.
Pairing pairing_for(const CompileOptions& options) {
  const Precision precision = Precision::parse(options.precision);
  if (!options.targets.at(0).has_bfloat16_dot()) return {};
  return {precision.matmul == Precision::Level::Medium, precision.conv == Precision::Level::Medium};
}

int64_t bits_of(const std::string& quantize) {
  if (quantize == "int8" || quantize == "int4") return quantize == "int8" ? 8 : 4;
  throw UnsupportedError(cat("unknown quantisation '", quantize, "': use int8 or int4"));
}

Scheduler scheduler_for(const Target& target, const CompileOptions& options) {
  if (options.reference) return reference_schedule;
  return [&](const Function& body) {
    Knobs knobs = options.tuning.knobs_for(target, print(body));
    return cpu_schedule(body, target, knobs);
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
  const Pairing pairing = pairing_for(options);
  verify(module);
  module = clean(std::move(module));
  if (!options.reference) module = merge_projections(prepare_constants(std::move(module)));
  if (!options.quantize.empty()) {
    module = quantise_weights(prepare_constants(std::move(module)), bits_of(options.quantize));
  }
  if (options.reference) return fuse_nothing(own_results(std::move(module)));
  module = prepare_constants(std::move(module));
  module = prepare_constants(fold_batch_norms(std::move(module)));
  module = find_attention(std::move(module));
  module = split_group_norms(std::move(module));
  module = prepare_constants(pack_contractions(std::move(module), pairing));
  module = share_packed_weights(std::move(module));
  module = own_results(std::move(module));
  module = fuse(std::move(module));
  module = choose_layouts(std::move(module));
  verify(module);
  return module;
}

void compile(Module module, const CompileOptions& options, OutputFile& file) {
  std::vector<Module> modules;
  modules.push_back(std::move(module));
  compile(std::move(modules), options, file);
}

void compile(std::vector<Module> modules, const CompileOptions& options, OutputFile& file) {
  for (Module& module : modules) module = optimise(std::move(module), options);
  ArtifactWriter writer(modules, file, options.precision);
  for (const Target& target : options.targets) {
    writer.add_variant(target, scheduler_for(target, options), options.objects);
  }
  writer.add_weights();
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
  return (stage == Stage::Llvm ? llvm_listing : assembly_listing)(kernels.all(), target);
}

}  // namespace flambeau
