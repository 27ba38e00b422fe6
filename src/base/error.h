// The errors that users see, and where in their program each one arose.
#pragma once

#include <source_location>
#include <stdexcept>
#include <string>

#include "base/text.h"

namespace flambeau {

/// Thrown as itself for a malformed program, a failure of the system, or a fault of ours.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The program is valid, but cannot be compiled.
struct UnsupportedError : Error {
  using Error::Error;
};

/// This call is wrong.
struct InputError : Error {
  using Error::Error;
};

/// The call's sizes suit the program, but an element does not, as when an index is out of range.
struct DataError : InputError {
  using InputError::InputError;
};

/// This file is wrong.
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

/// One indented line for each part.
std::string describe(const Mismatch& mismatch);

/// Rejects a malformed program.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw Error(cat(message...));
}

/// States what our own code guarantees.
void invariant(bool condition, std::source_location where = std::source_location::current());

}  // namespace flambeau
