#include "runtime/capi/signatures.h"

#include <charconv>

namespace flambeau {
namespace {

/// "n" and "min(n, 4)", for "[n, min(n, 4)]".
std::vector<std::string> split_sizes(std::string_view shape) {
  std::vector<std::string> sizes(1);
  int depth = 0;
  for (const char c : shape.substr(std::min<size_t>(1, shape.size()), shape.size() - 2)) {
    depth += c == '(' ? 1 : c == ')' ? -1 : 0;
    if (c == ',' && depth == 0) {
      sizes.emplace_back();
    } else if (c != ' ' || !sizes.back().empty()) {
      sizes.back() += c;
    }
  }
  return sizes;
}

/// For a file that stores no bounds: those of a number or of a symbol, and else none.
std::pair<int64_t, int64_t> bounds_from(const std::string& text, const stored::Function& function) {
  int64_t fixed = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), fixed).ptr ==
          text.data() + text.size() &&
      !text.empty()) {
    return {fixed, fixed};
  }
  for (size_t i = 0; function.symbols() != nullptr && i < function.symbols()->size(); ++i) {
    const stored::Symbol& symbol = *function.symbols()->Get(i);
    if (symbol.name()->string_view() == text) return {symbol.least(), symbol.most()};
  }
  return {0, INT64_MAX};
}

}  // namespace

Signatures::Signatures(const Model& model) {
  for (const stored::Function* function : *model.variant().functions()) {
    methods_.push_back({function->name()->c_str(), function->inputs()->size(),
                        function->outputs()->size(), add(*function, *function->inputs()),
                        add(*function, *function->outputs())});
  }
}

const FlambeauPort* Signatures::add(const stored::Function& function, const Ports& ports) {
  const auto described = [&](const stored::Port* port) {
    const auto dtype = static_cast<DType>(port->dtype());
    return FlambeauPort{port->name()->c_str(),
                        port->object() == nullptr ? nullptr : port->object()->c_str(),
                        {dlpack_code(dtype), static_cast<uint8_t>(8 * size_of(dtype)), 1},
                        port->sizes()->size(),
                        add(function, *port),
                        port->written() ? 1 : 0};
  };
  return ports_.emplace_back(mapped(ports, described)).data();
}

const FlambeauSize* Signatures::add(const stored::Function& function, const stored::Port& port) {
  std::vector<std::string> texts = split_sizes(port.shape()->string_view());
  texts.resize(port.sizes()->size());
  const bool has_bounds = port.bounds() != nullptr && port.bounds()->size() == 2 * texts.size();
  std::vector<FlambeauSize>& sizes = sizes_.emplace_back();
  for (size_t axis = 0; axis < texts.size(); ++axis) {
    const auto [least, most] =
        has_bounds ? std::pair(port.bounds()->Get(2 * axis), port.bounds()->Get(2 * axis + 1))
                   : bounds_from(texts[axis], function);
    sizes.push_back({texts_.emplace_back(texts[axis]).c_str(), least, most});
  }
  return sizes.data();
}

}  // namespace flambeau
