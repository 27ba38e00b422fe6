// A model that is linked into a program, as `flambeau compile --emit object` lays it out. Object
// files that users have built depend on it.
#pragma once

#include <cstdint>

namespace flambeau {

inline constexpr uint64_t kEmbeddedVersion = 1;

struct EmbeddedKernel {
  const char* target;  ///< Of its variant.
  const char* name;
  void* address;
};

}  // namespace flambeau

struct FlambeauEmbeddedModel {
  uint64_t version;
  const char* file;  ///< The .flam file, without its shared objects.
  uint64_t file_bytes;
  const flambeau::EmbeddedKernel* kernels;
  uint64_t kernel_count;
};
