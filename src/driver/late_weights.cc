#include "driver/late_weights.h"

#include <utility>

#include "abi/container.h"
#include "passes/passes.h"
#include "passes/quantise/weights.h"

namespace flambeau {

void compile_with_late_weights(Module module, const std::map<std::string, bool>& weights,
                               const CompileOptions& options, OutputFile& file) {
  module = lower_complex(std::move(module));
  const Values params = module.main.params;
  const std::vector<Parameter> parameters = std::exchange(module.parameters, {});
  module.main.params.clear();
  Module initialiser{.name = "prepare"};
  for (size_t i = 0; i < params.size(); ++i) {
    const bool is_late = weights.contains(parameters[i].name) && !parameters[i].written &&
                         params[i].type().bytes().as_int() && !options.targets.at(0).is_gpu();
    Module& taker = is_late ? initialiser : module;
    taker.main.params.push_back(params[i]);
    taker.parameters.push_back(parameters[i]);
    if (is_late) {
      module.constants.push_back(
          {params[i], parameters[i].name, {}, weights.at(parameters[i].name)});
    }
  }

  module = optimise(std::move(module), options);
  module.main.params = params;
  module.parameters = parameters;
  std::erase_if(module.constants, [&](const Constant& c) { return contains(params, c.value); });
  initialiser.constants = module.constants;
  if (!initialiser.parameters.empty()) {
    Function prepare = std::exchange(module.prepare, {});
    for (const Value& result : prepare.results) {
      module.main.params.push_back(result);
      module.parameters.push_back(
          {initialiser.outputs.emplace_back(cat("prepared_", initialiser.outputs.size()))});
    }
    prepare.params = initialiser.main.params;
    initialiser.main = std::move(prepare);
  }
  write_artifact(std::array{std::move(module), fuse_initialiser(std::move(initialiser))}, options,
                 file);
}

bool looks_learned(const Bytes& floats) {
  const Constant constant{Value(TensorType{DType::F32, {}}), "", floats};
  return is_finite(constant) && !is_filter_bank(constant);
}

std::string fingerprint(const Module& module) {
  std::string text = print(module);
  for (const Constant& constant : module.constants) text += cat(checksum(constant.data.view), "\n");
  for (const Node& node : module.main.nodes) {
    if (node.origin) text += describe(*node.origin, "\n");
  }
  return text;
}

}  // namespace flambeau
