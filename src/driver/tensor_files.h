// The files that the command line reads tensors from and writes them to.
#pragma once

#include <map>

#include "base/file.h"
#include "runtime/memory.h"

namespace flambeau {

/// A view into a mapped file.
struct StoredTensor {
  TensorView view;
  Bytes file;
};

StoredTensor read_npy(const std::filesystem::path& path);
std::map<std::string, StoredTensor> read_safetensors(const std::filesystem::path& path);
/// The tensors must be row-major.
void write_safetensors(const std::filesystem::path& path,
                       const std::vector<std::pair<std::string, TensorView>>& tensors);

}  // namespace flambeau
