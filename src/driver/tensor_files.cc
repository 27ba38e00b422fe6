#include "driver/tensor_files.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/lexer.h"

namespace flambeau {
namespace {

using Names = std::array<std::string_view, 10>;  // In the order of DType.
constexpr Names kNumpyNames{"|b1", "|u1", "|i1",      "<i2", "<i4",
                            "<i8", "<f2", "bfloat16", "<f4", "<f8"};
constexpr Names kSafetensorsNames{"BOOL", "U8",  "I8",   "I16", "I32",
                                  "I64",  "F16", "BF16", "F32", "F64"};

DType dtype_named(const Names& names, const std::string& name) {
  if (!contains(names, name)) {
    throw FormatError(cat("the dtype '", name, "' is not one of ", join(names)));
  }
  return static_cast<DType>(position_of(names, name));
}

size_t little_endian(const Bytes& file, size_t offset, size_t width) {
  size_t value = 0;
  std::memcpy(&value, file.slice(offset, width).view.data(), width);
  return value;
}

StoredTensor tensor_at(const Bytes& file, size_t offset, DType dtype, const Ints& shape) {
  const int64_t bytes = checked_bytes(dtype, shape);
  return {{const_cast<char*>(file.slice(offset, bytes).view.data()), dtype, shape, {}, true}, file};
}

/// Names the file in any error.
template <class Parse>
auto parse_file(const std::filesystem::path& path, std::string_view format, Parse parse) {
  const Bytes file = map_file(path);
  try {
    return parse(file);
  } catch (const std::exception& error) {
    throw FormatError(cat(path.string(), ": cannot read it as ", format, ": ", error.what()));
  }
}

}  // namespace

StoredTensor read_npy(const std::filesystem::path& path) {
  return parse_file(path, "a .npy file", [](const Bytes& file) {
    if (!file.view.starts_with("\x93NUMPY")) throw FormatError("it was not written by numpy.save");
    const size_t width = little_endian(file, 6, 1) == 1 ? 2 : 4,
                 length = little_endian(file, 8, width);
    Lexer lexer(file.slice(8 + width, length).view);
    std::string type;
    Ints shape;
    bool column_major = false;
    lexer.expect("{");
    lexer.list("}", [&] {
      const std::string key = lexer.string();
      lexer.expect(":");
      if (key == "shape") {
        lexer.expect("(");
        shape = lexer.list(")", [&] { return lexer.integer(); });
      } else if (key == "descr") {
        type = lexer.string();
      } else {
        column_major = lexer.name() == "True";
      }
      return key;
    });
    StoredTensor tensor =
        tensor_at(file, 8 + width + length, dtype_named(kNumpyNames, type), shape);
    if (column_major) {
      std::exclusive_scan(shape.begin(), shape.end(), std::back_inserter(tensor.view.strides),
                          int64_t{1}, std::multiplies());
    }
    return tensor;
  });
}

std::map<std::string, StoredTensor> read_safetensors(const std::filesystem::path& path) {
  return parse_file(path, "safetensors", [](const Bytes& file) {
    const size_t length = little_endian(file, 0, 8);
    const auto header = nlohmann::json::parse(file.slice(8, length).view);
    std::map<std::string, StoredTensor> tensors;
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = entry.at("data_offsets").get<std::array<size_t, 2>>();
      const Bytes data =
          file.slice(8 + length, file.view.size() - 8 - length).slice(begin, end - begin);
      tensors[name] =
          tensor_at(data, 0, dtype_named(kSafetensorsNames, entry.at("dtype")), entry.at("shape"));
    }
    return tensors;
  });
}

void write_safetensors(const std::filesystem::path& path,
                       const std::vector<std::pair<std::string, TensorView>>& tensors) {
  auto header = nlohmann::ordered_json::object();
  int64_t end = 0;
  for (const auto& [name, view] : tensors) {
    const int64_t begin = std::exchange(end, end + view.count() * size_of(view.dtype));
    header[name] = {{"dtype", kSafetensorsNames.at(static_cast<size_t>(view.dtype))},
                    {"shape", view.shape},
                    {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  const uint64_t length = round_up(text.size(), 8);
  text.resize(length, ' ');
  OutputFile file(path);
  file.append({reinterpret_cast<const char*>(&length), sizeof(length)});
  file.append(text);
  for (const auto& [name, view] : tensors) {
    file.append({static_cast<const char*>(view.data),
                 static_cast<size_t>(view.count() * size_of(view.dtype))});
  }
  file.commit();
}

}  // namespace flambeau
