// What every front end may pass to a converter in place of a value.
#pragma once

#include <string>

namespace flambeau {

/// An argument of a kind that no converter reads: a device, a layout.
struct Opaque {
  std::string kind, text;
};

}  // namespace flambeau
