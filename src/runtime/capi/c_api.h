// What the files of the C API share.
#pragma once

#include <cstring>
#include <span>

#include "base/error.h"
#include "flambeau/flambeau.h"
#include "runtime/capi/signatures.h"

struct FlambeauModel {
  std::shared_ptr<const flambeau::Model> model;
  flambeau::Signatures signatures{*model};
};

namespace flambeau {

/// A call was cancelled, or has timed out.
struct Stopped : Error {
  Stopped(FlambeauStatus why, const std::string& message) : Error(message), status(why) {}

  FlambeauStatus status;
};

/// Converts an exception to a status, and saves its message for flambeau_last_error.
FlambeauStatus status_of(const std::exception& error);

/// No exception may cross into C.
template <class Action>
FlambeauStatus attempt(Action action) {
  try {
    action();
    return FLAMBEAU_OK;
  } catch (const std::exception& error) {
    return status_of(error);
  }
}

template <class T>
T* non_null(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw InputError(cat(name, " is null"));
  return pointer;
}

template <class T>
std::span<T> span_of(T* items, size_t count, std::string_view name) {
  return {count == 0 ? items : non_null(items, name), count};
}

/// The position of a method, or of the first if `name` is null.
inline int method_position(const Model& model, const char* name) {
  return name == nullptr ? 0 : model.find_function(name);
}

/// Copies a caller's options struct, whose first field is its own size. A struct from an earlier
/// release is shorter, and the fields that it lacks are set to zero.
template <class Options>
Options whole_options(const Options* given, size_t first_size = sizeof(Options)) {
  const size_t size = non_null(given, "options")->size;
  if (size != first_size && size != sizeof(Options)) {
    throw InputError("set the options' `size` to the size of their struct");
  }
  Options options{};
  std::memcpy(&options, given, size);
  return options;
}

}  // namespace flambeau
