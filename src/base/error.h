// The errors that users see, and where in their program each one arose.
#pragma once

#include <source_location>
#include <stdexcept>
#include <string>

#include "base/text.h"

namespace flambeau {

/// The base class. It is thrown directly for a malformed program, a system failure or our own bug.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The program is valid, but cannot be compiled.
struct UnsupportedError : Error {
  using Error::Error;
};

/// The arguments of a call are invalid.
struct InputError : Error {
  using Error::Error;
};

/// The call's sizes are valid but a tensor's element is not, such as an index that is out of range.
struct DataError : InputError {
  using InputError::InputError;
};

/// A file is missing, damaged or of the wrong kind.
struct FormatError : Error {
  using Error::Error;
};

/// The place in the user's model that a value came from. Any field may be empty.
struct Origin {
  std::string op;        ///< "aten.add.Tensor"
  std::string module;    ///< "encoder.layer.0"
  std::string location;  ///< "model.py:42"
  std::string source;    ///< The text of that line.
};

/// "model.py:42: <headline> (in <module>)", and the source line below it.
std::string describe(const Origin& origin, std::string_view headline);

struct Mismatch {
  std::string expected, got, fix = {};
};

/// One indented line for each field.
std::string describe(const Mismatch& mismatch);

/// Rejects a malformed program.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw Error(cat(message...));
}

/// Asserts an internal invariant. Throws an Error that asks for a bug report if it is false.
void invariant(bool condition, std::source_location where = std::source_location::current());

}  // namespace flambeau
