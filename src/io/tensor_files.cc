#include "io/tensor_files.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "io/lexer.h"
#include "io/zip.h"

namespace flambeau {
namespace {

using Names = std::array<std::string_view, kDTypeCount>;  // In the order of DType; "" for none.
constexpr Names kNumpyNames{"b1", "u1", "i1", "i2", "i4", "i8", "f2", "bfloat16", "f4", "f8",
                            "",   "u2", "u4", "u8", "",   "",   "",   "",         "c8", "c16"};
constexpr Names kSafetensorsNames{
    "BOOL", "U8",  "I8",  "I16", "I32",     "I64",     "F16",         "BF16",        "F32", "F64",
    "",     "U16", "U32", "U64", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "C64", ""};

DType dtype_named(const Names& names, const std::string& name) {
  std::vector known(names.begin(), names.end());
  std::erase(known, "");
  if (!contains(known, name)) {
    throw FormatError(cat("the dtype '", name, "' is not one of ", join(known)));
  }
  return static_cast<DType>(position_of(names, name));
}

size_t little_endian(const Bytes& file, size_t offset, size_t width) {
  size_t value = 0;
  std::memcpy(&value, file.slice(offset, width).view.data(), width);
  return value;
}

StoredTensor tensor_at(const Bytes& file, size_t offset, DType dtype, const Ints& shape) {
  kAxes.check(shape.size());
  return {dtype, shape, file.slice(offset, checked_bytes(dtype, shape))};
}

struct NpyHeader {
  std::string type;
  Ints shape;
  bool is_column_major = false;
};

/// The text is a Python dict.
NpyHeader parse_npy_header(std::string_view text) {
  kHeaderBytes.check(text.size());
  NpyHeader header;
  Lexer lexer(text);
  lexer.expect("{");
  const auto keys = lexer.list("}", [&] {
    const std::string key = lexer.string();
    lexer.expect(":");
    if (key == "shape") {
      lexer.expect("(");
      header.shape = lexer.list(")", [&] {
        const int64_t size = lexer.integer();
        lexer.accept("L");  // As Python 2 wrote it.
        return size;
      });
    } else if (key == "descr") {
      if (lexer.peek() == "[") throw FormatError("it holds records; save each field by itself");
      header.type = lexer.string();
    } else {
      header.is_column_major = lexer.name() == "True";
    }
    return key;
  });
  if (!contains(keys, "shape") || header.type.empty()) throw FormatError("its header lacks a key");
  if (header.type == "|O") throw FormatError("it holds pickled objects, which are never loaded");
  return header;
}

Bytes with_bytes_swapped(const Bytes& data, int64_t width) {
  std::string swapped(data.view);
  for (auto at = swapped.begin(); at != swapped.end(); at += width) std::reverse(at, at + width);
  return Bytes::own(std::move(swapped));
}

/// Names the file in any error.
template <class Parse>
auto parse_file(const std::filesystem::path& path, std::string_view format, Parse parse) {
  const Bytes file = map_file(path);
  try {
    return parse(file);
  } catch (const Error& error) {
    throw FormatError(cat(path.string(), ": cannot read it as ", format, ": ", error.what()));
  }
}

}  // namespace

TensorView StoredTensor::view() const {
  TensorView view{const_cast<char*>(data.view.data()), dtype, shape, {}, true};
  if (is_column_major) {
    std::exclusive_scan(shape.begin(), shape.end(), std::back_inserter(view.strides), int64_t{1},
                        std::multiplies());
  }
  return view;
}

StoredTensor parse_npy(const Bytes& file) {
  if (!file.view.starts_with("\x93NUMPY")) throw FormatError("it was not written by numpy.save");
  const size_t version = little_endian(file, 6, 1);
  if (version < 1 || version > 3) throw FormatError(cat("it has the unknown version ", version));
  const size_t width = version == 1 ? 2 : 4, length = little_endian(file, 8, width);
  const NpyHeader header = parse_npy_header(file.slice(8 + width, length).view);
  const DType dtype = dtype_named(kNumpyNames, header.type.substr(1));
  StoredTensor tensor = tensor_at(file, 8 + width + length, dtype, header.shape);
  if (header.type[0] == '>') {
    tensor.data = with_bytes_swapped(tensor.data, size_of(real_type(dtype)));
  }
  tensor.is_column_major = header.is_column_major;
  return tensor;
}

StoredTensors parse_npz(const Bytes& file) {
  constexpr std::string_view kSuffix = ".npy";
  const Zip zip(file);
  StoredTensors tensors;
  for (const std::string& name : zip.ending_in(kSuffix)) {
    tensors[name.substr(0, name.size() - kSuffix.size())] = parse_npy(Bytes::own(zip.copy(name)));
  }
  if (tensors.empty()) throw FormatError("it holds no arrays; a torch.save file is never loaded");
  return tensors;
}

StoredTensors parse_safetensors(const Bytes& file) try {
  const size_t length = little_endian(file, 0, 8);
  const std::string_view text = file.slice(8, length).view;
  kHeaderBytes.check(length);
  check_json_nesting(text);
  const auto header = nlohmann::json::parse(text);
  const Bytes body = file.slice(8 + length, file.view.size() - 8 - length);
  const auto integers = [](const nlohmann::json& list) {
    return mapped(list, [](const nlohmann::json& number) {
      if (!number.is_number_unsigned()) throw FormatError("a size or an offset is no whole number");
      return number.get<int64_t>();
    });
  };
  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const Ints ends = integers(entry.at("data_offsets"));
    if (ends.size() != 2) throw FormatError(cat("'", name, "' needs two offsets"));
    const StoredTensor& tensor = tensors[name] =
        tensor_at(body, ends[0], dtype_named(kSafetensorsNames, entry.at("dtype")),
                  integers(entry.at("shape")));
    if (ends[0] + std::ssize(tensor.data.view) != ends[1]) {
      throw FormatError(cat("the offsets of '", name, "' do not match its shape"));
    }
  }
  return tensors;
} catch (const nlohmann::json::exception& error) {
  throw FormatError(error.what());
}

StoredTensor read_tensor(const std::filesystem::path& path) {
  if (map_file(path).view.starts_with("\x93NUMPY")) {
    return parse_file(path, "a .npy file", parse_npy);
  }
  const StoredTensors all = read_tensors(path);
  if (all.size() == 1) return all.begin()->second;
  throw FormatError(cat(path.string(), " holds ", all.size(), " tensors; give it with --inputs"));
}

StoredTensors read_tensors(const std::filesystem::path& path) {
  return map_file(path).view.starts_with("PK\3\4")
             ? parse_file(path, "a .npz file", parse_npz)
             : parse_file(path, "safetensors", parse_safetensors);
}

void write_safetensors(const std::filesystem::path& path,
                       std::vector<std::pair<std::string, TensorView>> tensors) {
  // The format allows no padding, so the widest dtypes go first: each tensor is then aligned.
  std::ranges::sort(tensors, {}, [](const auto& each) {
    return std::pair(-size_of(each.second.dtype), each.first);
  });
  auto header = nlohmann::ordered_json::object();
  int64_t end = 0;
  for (const auto& [name, view] : tensors) {
    const int64_t begin = std::exchange(end, end + view.bytes());
    const std::string_view dtype = kSafetensorsNames.at(static_cast<size_t>(view.dtype));
    if (dtype.empty()) {
      throw UnsupportedError(cat("safetensors has no ", long_name(view.dtype), " for '", name,
                                 "'; have the model return torch.view_as_real of it"));
    }
    header[name] = {{"dtype", dtype}, {"shape", view.shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const uint64_t length = round_up(text.size(), 8);
  text.resize(length, ' ');
  OutputFile file(path);
  file.append({reinterpret_cast<const char*>(&length), sizeof(length)});
  file.append(text);
  for (const auto& [name, view] : tensors) {
    file.append({static_cast<const char*>(view.data), static_cast<size_t>(view.bytes())});
  }
  file.commit();
}

}  // namespace flambeau
