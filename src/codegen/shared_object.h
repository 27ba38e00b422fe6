// The layout of the shared objects that `compile_kernels` makes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace flambeau {

/// A shared object whose code is right wherever it is placed, with no loader.
struct SelfContainedCode {
  struct Segment {
    uint64_t address, offset, size;  ///< `offset` is in the file.
  };

  std::vector<Segment> segments;              ///< Its code and its constants, by address.
  std::map<std::string, uint64_t> functions;  ///< Their addresses.
};

/// Throws an UnsupportedError if the code has variables or imports, as a user's C function may.
SelfContainedCode read_self_contained(std::string_view shared_object);

}  // namespace flambeau
