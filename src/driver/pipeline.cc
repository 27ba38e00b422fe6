#include "driver/pipeline.h"

#include "codegen/gpu.h"
#include "codegen/native.h"
#include "driver/artifact_writer.h"
#include "driver/methods.h"
#include "frontend/onnx/import.h"
#include "frontend/pt2/archive.h"
#include "frontend/pt2/import.h"
#include "passes/passes.h"
#include "schedule/schedule.h"

namespace flambeau {
namespace {

Scheduler scheduler_for(const Target& target, const CompileOptions& options) {
  if (options.reference) return reference_schedule;
  return [&](const Function& body) {
    Knobs knobs = options.tuning.knobs_for(target, print(body));
    return schedule_for(body, target, knobs);
  };
}

}  // namespace

bool is_onnx_model(const std::filesystem::path& path) {
  return onnx::is_model(map_file(path).view, path);
}

Module read_module(const std::filesystem::path& path, const Shapes& examples) {
  const Bytes file = map_file(path);
  try {
    if (looks_like_text_ir(file.view)) return parse_module(file.view);
    if (onnx::is_model(file.view, path)) {
      return onnx::import_model(onnx::parse_model(file, path), examples);
    }
    return import_program(pt2::read_archive(file));
  } catch (const FormatError& error) {
    throw FormatError(cat(path.string(), ": ", error.what()));
  }
}

Module read_signature(const std::filesystem::path& path, const Shapes& examples) {
  const Bytes file = map_file(path);
  return onnx::is_model(file.view, path)
             ? onnx::import_signature(onnx::parse_model(file, path), examples)
             : import_signature(pt2::read_archive(file));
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
  link_methods(modules, options);
  compile_linked(std::move(modules), options, file);
}

void link_methods(std::span<Module> modules, const CompileOptions& options) {
  ModulePatterns{options.keep}.require_used(modules);
  if (modules.size() > 1 && !options.targets.at(0).is_gpu()) find_tied_weights(modules);
}

void compile_linked(std::vector<Module> modules, const CompileOptions& options, OutputFile& file) {
  for (Module& module : modules) module = optimise(std::move(module), options);
  write_artifact(modules, options, file);
}

std::vector<Target> useful_targets(std::span<const Module> modules, const CompileOptions& options) {
  std::vector<Target> targets = options.targets;
  std::erase_if(targets, [&](const Target& target) {
    const auto uses_tiles = [&](const Module& module) { return uses_amx(module.main, target); };
    return target.has_amx() &&
           std::ranges::count(options.targets, target.needs & ~kAmx, &Target::needs) != 0 &&
           (options.reference || std::ranges::none_of(modules, uses_tiles));
  });
  return targets;
}

void write_artifact(std::span<const Module> modules, const CompileOptions& options,
                    OutputFile& file) {
  ArtifactWriter writer(modules, file, options.precision.policy, options.progress);
  for (const Target& target : useful_targets(modules, options)) {
    writer.add_variant(target, scheduler_for(target, options), options.objects);
  }
  writer.add_weights();
  for (const auto& [name, data] : options.assets) writer.add_asset(name, data);
  if (options.generation) writer.set_generation(*options.generation);
  if (options.error) writer.set_error({options.error->allowed, options.error->measured});
  writer.finish();
}

std::string note_on_growth(const Bytes& artifact, const CompileOptions& options) {
  constexpr double kMostGrowth = 2, kSmallFile = 16e6;
  const stored::Artifact& header = read_header(artifact);
  double size = 0;
  for (const stored::Extent* weight : *header.weights()) {
    size += static_cast<double>(weight->size());
  }
  const double growth = size / static_cast<double>(header.source_bytes());
  const auto& kernels = *header.variants()->Get(0)->kernels();
  const auto is_winograd = [](const auto* name) {
    return name->string_view().starts_with("winograd");
  };
  if (options.prefer == Prefer::Size || size < kSmallFile || growth <= kMostGrowth ||
      std::none_of(kernels.begin(), kernels.end(), is_winograd)) {
    return "";
  }
  return cat("the stored weights take ", std::lround(size / 1e6), " MB, or ",
             std::round(10 * growth) / 10,
             " times the model's own, since filters are transformed for speed; for a smaller and a "
             "little slower file, use --prefer size, or prefer=\"size\" in Python");
}

std::string listing(Module module, const CompileOptions& options, Stage stage) {
  ModulePatterns{options.keep}.require_used({&module, 1});
  if (stage == Stage::Imported) return print(module);
  module = optimise(std::move(module), options);
  if (stage == Stage::Graph) return print(module);
  const Target target = useful_targets({&module, 1}, options).at(0);
  KernelSet kernels;
  assemble(module, SharedValues({&module, 1}), scheduler_for(target, options), kernels);
  if (stage == Stage::Loops) {
    return join(kernels.all(), "\n", [](const Kernel& kernel) { return print(kernel); });
  }
  if (stage == Stage::Source && target.is_gpu()) return gpu_source(kernels.all(), target).text;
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
