// The tensors that an ONNX file holds, itself or in the files beside it.
#pragma once

#include <map>

#include "base/containers.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/file.h"

namespace flambeau::onnx {

/// ONNX's number for an element type.
struct ElementType {
  int64_t code = 0;

  /// As ONNX Runtime prints it: "float", "int64".
  std::string name() const;
  /// Nothing for a type that Flambeau lacks, such as strings.
  std::optional<DType> dtype() const;
  /// For an integer of two or four bits, the byte type that holds it once it is unpacked.
  std::optional<DType> unpacked() const;
  int64_t bits() const;
};

struct StoredTensor {
  std::string name;
  ElementType element;
  Ints shape;
  /// Row-major, with narrow integers unpacked. Empty if the element type is not supported.
  Bytes data;
};

/// Maps the files of a model's external data, each once.
class ExternalData {
 public:
  explicit ExternalData(std::filesystem::path model) : model_(std::move(model)) {}

  /// Throws a FormatError if `location` is not a file in the model's folder or below it.
  const Bytes& open(const std::string& location);
  std::vector<std::filesystem::path> files() const;

 private:
  std::filesystem::path model_;
  std::map<std::filesystem::path, Bytes> mapped_;
};

/// A pair of a key and a value.
std::pair<std::string, std::string> parse_entry(const Bytes& message);
StoredTensor parse_tensor(const Bytes& message, ExternalData& external);

}  // namespace flambeau::onnx
