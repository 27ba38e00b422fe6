#include "support.h"

namespace flambeau {

std::shared_ptr<const Model> compile_text(std::string_view text, const CompileOptions& options,
                                          int threads) {
  OutputFile file;
  compile(parse_module(text), options, file);
  return std::make_shared<const Model>(file.map(), threads);
}

std::vector<float> floats_of(const OutputTensor& tensor) {
  const auto* first = static_cast<const float*>(tensor.memory.data());
  return {first, first + tensor.view().count()};
}

}  // namespace flambeau
