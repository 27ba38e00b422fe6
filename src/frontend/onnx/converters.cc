// The table of converters.
#include "frontend/onnx/import.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

const std::map<std::string, Converter, std::less<>>& converters_by_name() {
  static const auto by_name = [] {
    std::map<std::string, Converter, std::less<>> all;
    for (const auto family : kFamilies) {
      for (const Converter& converter : family()) {
        std::istringstream names{std::string(converter.names)};
        for (std::string name; names >> name;) {
          if (name.starts_with("ms.")) name.replace(0, 2, "com.microsoft");
          invariant(all.emplace(name, converter).second);
        }
      }
    }
    return all;
  }();
  return by_name;
}

}  // namespace

const Convert* find_converter(std::string_view op, int64_t opset) {
  const auto found = converters_by_name().find(op);
  const bool suits =
      found != converters_by_name().end() && found->second.since <= opset && opset <= kNewestOpset;
  return suits ? &found->second.convert : nullptr;
}

std::vector<std::string> supported_operators() {
  return mapped(converters_by_name(), [](const auto& entry) {
    return entry.first.find('.') != std::string::npos ? entry.first : "ai.onnx." + entry.first;
  });
}

}  // namespace flambeau::onnx
