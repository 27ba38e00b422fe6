#include "io/protobuf.h"

#include <cstring>

#include "base/error.h"

namespace flambeau::protobuf {
namespace {

[[noreturn]] void refuse_short_message() { throw FormatError("the file is cut short or damaged"); }

uint64_t take_varint(std::string_view& rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  refuse_short_message();
}

}  // namespace

void Field::expect(Encoding encoding) const {
  if (encoding_ != encoding) {
    throw FormatError(cat("the file is damaged: field ", number, " has the wrong type"));
  }
}

int64_t Field::integer() const {
  expect(kVarint);
  return static_cast<int64_t>(varint_);
}

float Field::real() const {
  expect(kFixed32);
  float value = 0;
  std::memcpy(&value, bytes_.view.data(), sizeof value);
  return value;
}

const Bytes& Field::bytes() const {
  expect(kDelimited);
  return bytes_;
}

void Field::append_integers(std::vector<int64_t>& to) const {
  if (encoding_ != kDelimited) return to.push_back(integer());
  for (std::string_view rest = bytes_.view; !rest.empty();) {
    to.push_back(static_cast<int64_t>(take_varint(rest)));
  }
}

void Field::append_fixed(std::string& to) const {
  to += encoding_ == kVarint ? bytes().view : bytes_.view;
}

void read_fields(const Bytes& message, const std::function<void(const Field&)>& visit) {
  for (std::string_view rest = message.view; !rest.empty();) {
    const uint64_t tag = take_varint(rest);
    Field field;
    field.number = tag >> 3;
    field.encoding_ = tag & 7;
    uint64_t size = 0;
    switch (field.encoding_) {
      case Field::kVarint: field.varint_ = take_varint(rest); break;
      case Field::kFixed64: size = 8; break;
      case Field::kDelimited: size = take_varint(rest); break;
      case Field::kFixed32: size = 4; break;
      default: refuse_short_message();
    }
    if (field.number == 0 || size > rest.size()) refuse_short_message();
    field.bytes_ = message.slice(message.view.size() - rest.size(), size);
    rest.remove_prefix(size);
    visit(field);
  }
}

}  // namespace flambeau::protobuf
