#include "support.h"

#include "artifact_bytes.h"
#include "driver/methods.h"

namespace flambeau {

std::shared_ptr<const Model> compile_text(std::string_view text, const CompileOptions& options,
                                          int threads) {
  OutputFile file;
  compile(parse_module(text), options, file);
  return std::make_shared<const Model>(file.map(), threads);
}

std::vector<Target> tile_targets() {
  std::vector<Target> all{parse_targets("x86-64-v3")[0], parse_targets("x86-64-v4")[0]};
  if (!host_supports(all[1].name)) {
    all[1].name = all[0].name;
    all[1].processor = all[0].processor;
    all[1].dots = all[0].dots;
  }
  return all;
}

std::vector<float> floats_of(const OutputTensor& tensor) {
  const auto* first = static_cast<const float*>(tensor.memory.data());
  return {first, first + tensor.view().count()};
}

}  // namespace flambeau

std::string artifact_bytes(const std::vector<std::pair<std::string, std::string>>& methods) {
  using namespace flambeau;
  const auto parsed = [](const auto& x) { return std::pair(x.first, parse_module(x.second)); };
  CompileOptions options;
  options.assets = {{"labels", "cat\ndog\n"}};
  OutputFile file;
  compile(as_methods(mapped(methods, parsed)), options, file);
  return std::string(file.map().view);
}
