#include "runtime/capi/c_api.h"

namespace flambeau {
namespace {

thread_local std::string last_error;

}  // namespace

FlambeauStatus status_of(const std::exception& error) {
  last_error = error.what();
  if (const auto* stopped = dynamic_cast<const Stopped*>(&error)) return stopped->status;
  if (dynamic_cast<const UnsupportedError*>(&error) != nullptr) return FLAMBEAU_UNSUPPORTED_ERROR;
  if (dynamic_cast<const InputError*>(&error) != nullptr) return FLAMBEAU_INPUT_ERROR;
  return dynamic_cast<const FormatError*>(&error) != nullptr ? FLAMBEAU_FORMAT_ERROR
                                                             : FLAMBEAU_ERROR;
}

}  // namespace flambeau

const char* flambeau_version() { return FLAMBEAU_VERSION; }

const char* flambeau_last_error() { return flambeau::last_error.c_str(); }
