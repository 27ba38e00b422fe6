#include "frontend/onnx/stored_tensor.h"

#include <array>
#include <charconv>

#include "io/protobuf.h"

namespace flambeau::onnx {
namespace {

struct ElementKind {
  std::string_view name;
  std::optional<DType> dtype = std::nullopt;
  int64_t narrow_bits = 0;
};

const ElementKind& kind_of(ElementType type) {
  using enum DType;
  static const std::vector<ElementKind> kKinds{{"undefined"},
                                               {"float", F32},
                                               {"uint8", U8},
                                               {"int8", I8},
                                               {"uint16", U16},
                                               {"int16", I16},
                                               {"int32", I32},
                                               {"int64", I64},
                                               {"string"},
                                               {"bool", Bool},
                                               {"float16", F16},
                                               {"double", F64},
                                               {"uint32", U32},
                                               {"uint64", U64},
                                               {"complex64"},
                                               {"complex128"},
                                               {"bfloat16", BF16},
                                               {"float8e4m3fn", F8E4M3},
                                               {"float8e4m3fnuz", F8E4M3Z},
                                               {"float8e5m2", F8E5M2},
                                               {"float8e5m2fnuz", F8E5M2Z},
                                               {"uint4", U8, 4},
                                               {"int4", I8, 4},
                                               {"float4e2m1"},
                                               {"float8e8m0"},
                                               {"uint2", U8, 2},
                                               {"int2", I8, 2}};
  return kKinds[type.code > 0 && type.code < std::ssize(kKinds) ? type.code : 0];
}

bool lies_within(const std::filesystem::path& file, const std::filesystem::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

using Entries = std::map<std::string, std::string>;

Bytes external_bytes(Entries& entries, uint64_t size, ExternalData& external) {
  const auto number = [&](const std::string& key, uint64_t value) {
    if (!entries.contains(key)) return value;
    const std::string& text = entries[key];
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || *end != 0) throw FormatError(cat("its ", key, " is '", text, "'"));
    return value;
  };
  const Bytes& file = external.open(entries["location"]);
  const uint64_t offset = number("offset", 0), length = number("length", size);
  if (offset > file.view.size() || length > file.view.size() - offset) {
    throw FormatError(cat("its data reaches past the end of '", entries["location"], "'"));
  }
  return file.slice(offset, length);
}

/// The low `width` bytes of each.
std::string narrowed(const Ints& numbers, int64_t width) {
  std::string data;
  for (const int64_t& number : numbers) data.append(reinterpret_cast<const char*>(&number), width);
  return data;
}

std::string one_to_a_byte(std::string_view packed, int64_t count, int64_t bits, bool is_signed) {
  std::string data(count, 0);
  for (int64_t i = 0; i < count; ++i) {
    const int code =
        static_cast<uint8_t>(packed[i * bits / 8]) >> (i * bits % 8) & ((1 << bits) - 1);
    data[i] = static_cast<char>(is_signed && code >> (bits - 1) != 0 ? code - (1 << bits) : code);
  }
  return data;
}

int64_t checked_count(const Ints& shape) {
  kAxes.check(shape.size());
  int64_t bound = 1;  // With no zeros, since strides multiply the other sizes all the same.
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bound, std::max<int64_t>(size, 1), &bound) ||
        bound > kElements.most) {
      throw FormatError(cat("its shape [", join(shape), "] is negative or too large"));
    }
  }
  return contains(shape, 0) ? 0 : bound;
}

}  // namespace

std::string ElementType::name() const { return std::string(kind_of(*this).name); }

std::optional<DType> ElementType::dtype() const {
  return kind_of(*this).narrow_bits == 0 ? kind_of(*this).dtype : std::nullopt;
}

std::optional<DType> ElementType::unpacked() const { return kind_of(*this).dtype; }

int64_t ElementType::bits() const {
  const ElementKind& kind = kind_of(*this);
  return kind.narrow_bits != 0 || !kind.dtype ? kind.narrow_bits : 8 * size_of(*kind.dtype);
}

const Bytes& ExternalData::open(const std::string& location) {
  namespace fs = std::filesystem;
  if (model_.empty()) {
    throw FormatError(cat("its data is in '", location, "'; give the model's path, not its bytes"));
  }
  const fs::path folder = fs::absolute(model_).parent_path();
  const fs::path relative = fs::path(location).lexically_normal(), path = folder / relative;
  if (const auto found = mapped_.find(path); found != mapped_.end()) return found->second;
  const auto refuse = [&](std::string_view problem) {
    throw FormatError(cat("its data file '", location, "' ", problem));
  };
  constexpr std::string_view kOutside = "lies outside the model's folder";
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
      contains(location, '\0')) {
    refuse(kOutside);
  }
  std::error_code error;
  const fs::path real = fs::canonical(path, error);
  if (error || !fs::is_regular_file(real)) refuse("is missing; it must be beside the model");
  // In a download cache, the model and its data are both links into one other folder.
  if (!lies_within(real, fs::canonical(folder)) &&
      !lies_within(real, fs::canonical(model_).parent_path())) {
    refuse(kOutside);
  }
  return mapped_.emplace(path, map_file(real)).first->second;
}

std::vector<std::filesystem::path> ExternalData::files() const {
  return mapped(mapped_, [](const auto& entry) { return entry.first; });
}

std::pair<std::string, std::string> parse_entry(const Bytes& message) {
  std::pair<std::string, std::string> entry;
  protobuf::read_fields(message, [&](const protobuf::Field& f) {
    (f.number == 1 ? entry.first : entry.second) = f.text();
  });
  return entry;
}

StoredTensor parse_tensor(const Bytes& message, ExternalData& external) {
  StoredTensor tensor;
  std::string reals;
  Ints integers;
  Entries entries;
  bool is_external = false;
  protobuf::read_fields(message, [&](const protobuf::Field& f) {
    switch (f.number) {
      case 1: f.append_integers(tensor.shape); break;
      case 2: tensor.element = {f.integer()}; break;
      case 4:
      case 10: f.append_fixed(reals); break;
      case 5:
      case 7:
      case 11: f.append_integers(integers); break;
      case 8: tensor.name = f.text(); break;
      case 9: tensor.data = f.bytes(); break;
      case 13: entries.insert(parse_entry(f.bytes())); break;
      case 14: is_external = f.integer() == 1; break;
      default: break;
    }
  });
  const std::optional<DType> dtype = tensor.element.unpacked();
  if (!dtype) return {tensor.name, tensor.element, {}, {}};
  try {
    const int64_t count = checked_count(tensor.shape), bits = tensor.element.bits();
    const int64_t size = (count * bits + 7) / 8;
    if (is_external) {
      tensor.data = external_bytes(entries, size, external);
    } else if (tensor.data.view.empty()) {
      tensor.data =
          Bytes::own(reals.empty() ? narrowed(integers, size_of(*dtype)) : std::move(reals));
    }
    if (std::ssize(tensor.data.view) != size) {
      throw FormatError(cat("it has ", tensor.data.view.size(), " bytes, where its shape [",
                            join(tensor.shape), "] needs ", size));
    }
    if (bits < 8) {
      tensor.data = Bytes::own(one_to_a_byte(tensor.data.view, count, bits, dtype == DType::I8));
    }
  } catch (const FormatError& error) {
    throw FormatError(cat("the tensor '", tensor.name, "': ", error.what()));
  }
  return tensor;
}

}  // namespace flambeau::onnx
