#include "driver/pipeline.h"

#include <regex>

#include "codegen/native.h"
#include "driver/host_program.h"
#include "importer/import.h"
#include "passes/passes.h"
#include "runtime/session.h"
#include "schedule/schedule.h"

namespace flambeau {
namespace {

/// From any module to one of kernel launches.
Module optimise(Module module, const CompileOptions& options) {
  verify(module);
  module = clean(std::move(module));
  if (options.reference) return fuse_nothing(own_results(std::move(module)));
  module = prepare_constants(std::move(module));
  module = prepare_constants(fold_batch_norms(std::move(module)));
  module = split_group_norms(std::move(module));
  module = prepare_constants(pack_contractions(std::move(module)));
  module = share_packed_weights(std::move(module));
  module = own_results(std::move(module));
  module = fuse(std::move(module));
  module = choose_layouts(std::move(module));
  verify(module);
  return module;
}

Scheduler scheduler_for(const Target& target, const CompileOptions& options) {
  if (options.reference) return reference_schedule;
  return [&target](const Function& body) { return cpu_schedule(body, target); };
}

std::unique_ptr<stored::VariantT> write_variant(std::span<const Module> modules,
                                                const Target& target, const CompileOptions& options,
                                                ContainerWriter& container) {
  auto variant = std::make_unique<stored::VariantT>();
  KernelSet kernels;
  for (const Module& module : modules) {
    variant->functions.push_back(assemble(module, scheduler_for(target, options), kernels));
  }
  variant->target = target.name;
  variant->kernels = mapped(kernels.all(), [](const Kernel& kernel) { return kernel.name; });
  variant->library =
      std::make_unique<stored::Extent>(container.add(compile_kernels(kernels.all(), target)));
  return variant;
}

/// Gives the bytes of each weight. Each result of `prepare` is compiled for this machine as a
/// function of the stored constants, so only one is in memory at a time.
class WeightSource {
 public:
  WeightSource(const Module& module, const CompileOptions& options) {
    for (const Constant& constant : module.constants) {
      if (constant.data.view.empty() && !constant.value.type().bytes().is(0)) {
        throw FormatError(cat("the constant '", constant.name,
                              "' has no data: text IR only holds small constants"));
      }
      stored_.emplace(constant.value, constant.data.view);
    }
    if (module.prepare.results.empty()) return;
    for (const Value& result : module.prepare.results) {
      recipe_of_.emplace(result, recipes_.size());
      recipes_.push_back(recipe(module.prepare, result));
    }
    OutputFile file;
    ContainerWriter container(file);
    stored::ArtifactT header;
    header.variants.push_back(
        write_variant(recipes_, parse_targets("host")[0], options, container));
    container.finish(header);
    session_.emplace(std::make_shared<const Model>(file.map(), 0));
  }

  stored::Extent write(const Value& weight, ContainerWriter& container) {
    if (!session_ || stored_.contains(weight)) return container.add(stored_.at(weight));
    const int function = recipe_of_.at(weight);
    const auto inputs = mapped(recipes_[function].main.params, [&](const Value& constant) {
      return TensorView{const_cast<char*>(stored_.at(constant).data()), constant.dtype(),
                        mapped(constant.shape(), [](const Expr& size) { return size->value; })};
    });
    return container.add(session_->run(inputs, function)[0].bytes());
  }

 private:
  static Module recipe(const Function& prepare, const Value& result) {
    Module module{.main = backward_slice(prepare, result), .outputs = {"weight"}};
    module.main.params = free_values(module.main);
    module.parameters.resize(module.main.params.size());
    return fuse(own_results(pack_contractions(std::move(module))));
  }

  static Function backward_slice(const Function& function, const Value& result) {
    Function slice{{}, {}, {result}};
    ValueSet needed{result};
    for (auto node = function.nodes.rbegin(); node != function.nodes.rend(); ++node) {
      if (node->outputs.empty() || !needed.contains(node->output())) continue;
      needed.insert(node->inputs.begin(), node->inputs.end());
      slice.nodes.insert(slice.nodes.begin(), *node);
    }
    return slice;
  }

  ByValue<std::string_view> stored_;
  ByValue<int> recipe_of_;
  std::vector<Module> recipes_;
  std::optional<Session> session_;
};

void check_precision(const std::string& policy) {
  const std::regex form(
      "(highest|high|medium)|((matmul|conv)=(highest|high|medium))(,(matmul|conv)=(highest|high|"
      "medium))?");
  if (std::regex_match(policy, form)) return;
  throw UnsupportedError(
      cat("unknown precision '", policy,
          "': use highest, high, medium, or a list such as matmul=high,conv=highest"));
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

void compile(Module module, const CompileOptions& options, OutputFile& file) {
  check_precision(options.precision);
  module = optimise(std::move(module), options);
  ContainerWriter container(file);
  stored::ArtifactT header;
  header.precision = options.precision;
  for (const Target& target : options.targets) {
    header.variants.push_back(write_variant({&module, 1}, target, options, container));
  }
  const Values weights = weights_of(module);
  WeightSource source(module, options);
  for (const Value& weight : weights) header.weights.push_back(source.write(weight, container));
  for (const Parameter& parameter : module.parameters) {
    if (parameter.initial) {
      header.states.push_back(static_cast<int>(position_of(weights, *parameter.initial)));
    }
  }
  container.finish(header);
}

std::string listing(Module module, const CompileOptions& options, Stage stage) {
  if (stage == Stage::Imported) return print(module);
  module = optimise(std::move(module), options);
  if (stage == Stage::Graph) return print(module);
  const Target& target = options.targets.at(0);
  KernelSet kernels;
  assemble(module, scheduler_for(target, options), kernels);
  if (stage == Stage::Loops) {
    return join(kernels.all(), "\n", [](const Kernel& kernel) { return print(kernel); });
  }
  return (stage == Stage::Llvm ? llvm_listing : assembly_listing)(kernels.all(), target);
}

}  // namespace flambeau
