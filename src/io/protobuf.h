// The wire format of Protocol Buffers. Protobuf's own library copies each string that it parses,
// whereas this leaves a model's weights where they are mapped.
#pragma once

#include <functional>
#include <vector>

#include "base/file.h"

namespace flambeau::protobuf {

/// One field of a message. A getter throws a FormatError if the field is encoded as another type.
class Field {
 public:
  uint64_t number = 0;

  int64_t integer() const;
  float real() const;
  /// Of a string, or of a nested message.
  const Bytes& bytes() const;
  std::string text() const { return std::string(bytes().view); }

  // A repeated field is written either packed, or as one field for each element.

  void append_integers(std::vector<int64_t>& to) const;
  /// Appends the bytes of floats or doubles.
  void append_fixed(std::string& to) const;

 private:
  enum Encoding : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
  friend void read_fields(const Bytes& message, const std::function<void(const Field&)>& visit);

  void expect(Encoding encoding) const;

  uint64_t encoding_ = kVarint;
  uint64_t varint_ = 0;
  Bytes bytes_;
};

void read_fields(const Bytes& message, const std::function<void(const Field&)>& visit);

}  // namespace flambeau::protobuf
