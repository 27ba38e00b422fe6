#include "targets.h"

#include "frontend/onnx/import.h"
#include "frontend/pt2/import.h"
#include "frontend/pt2/python.h"
#include "io/tensor_files.h"
#include "tools/inspect/dry_run.h"
#include "tools/inspect/graphviz.h"

namespace flambeau {
namespace {

/// With the converters and the guards. The same JSON also serves as the config of its weights.
void program(std::string_view json) {
  pt2::Program parsed = pt2::parse_program(json);
  pt2::add_weights(parsed, json,
                   [](const std::string&) { return Bytes::own(std::string(1024, '\0')); });
  import_program(parsed);
}

void onnx_model(std::string_view file) { verify(onnx::import_model(onnx::parse_model({file}))); }

/// A size as sympy writes it, or else a guard.
void sizes(std::string_view text) {
  static const Exprs symbols{symbol("a"), symbol("b", {2, 512}), symbol("c", {})};
  const auto named = [](const std::string& name) { return symbols[name.size() % symbols.size()]; };
  if (text.find("Symbol") != std::string_view::npos) {
    pt2::parse_sympy(text, named);
  } else {
    pt2::parse_python(text, [&](const std::string& name, Lexer&) { return named(name); });
  }
}

void read_all(const StoredTensor& tensor) {
  std::vector<char> copy(tensor.data.view.size());
  tensor.view().copy_to(copy.data());
}

void npy(std::string_view file) {
  const Bytes bytes{file};
  if (!file.starts_with("PK")) return read_all(parse_npy(bytes));
  for (const auto& [name, tensor] : parse_npz(bytes)) read_all(tensor);
}

void safetensors(std::string_view file) {
  for (const auto& [name, tensor] : parse_safetensors({file})) read_all(tensor);
}

/// A whole file, or else a header alone, which gets a frame with the right checksum. It is then
/// walked as `flambeau inspect` does.
void header(std::string_view input) {
  std::string file(input);
  if (!looks_like_artifact(input)) {
    file = std::string("FLAMBEAU\1").append(55, '\0').append(input);
    const stored::Extent place(64, input.size(), checksum(input));
    file.append(reinterpret_cast<const char*>(&place), sizeof place).append("FLAMBEAU");
  }
  const Bytes bytes{file};
  const stored::Artifact& stored = read_header(bytes);
  const std::unique_ptr<stored::ArtifactT> whole(stored.UnPack());
  for (const auto& variant : whole->variants) {
    for (const auto& function : variant->functions) {
      dry_run(*function, mapped(function->inputs, [](const auto& port) { return port->example; }),
              false, 2);
    }
    draw(*variant);
  }
  verify_weights(bytes, stored);
}

}  // namespace

bool feed(std::string_view parser, std::string_view input) {
  static const std::map<std::string_view, void (*)(std::string_view)> kParsers{
      {"program", program},
      {"onnx", onnx_model},
      {"sizes", sizes},
      {"npy", npy},
      {"safetensors", safetensors},
      {"header", header},
      {"ir", [](std::string_view text) { parse_module(text); }}};
  try {
    kParsers.at(parser)(input);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace flambeau
