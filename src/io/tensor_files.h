// The files that the command line reads tensors from and writes them to.
#pragma once

#include <map>

#include "base/file.h"
#include "runtime/memory.h"

namespace flambeau {

struct StoredTensor {
  DType dtype = DType::F32;
  Ints shape;
  Bytes data;
  bool is_column_major = false;

  TensorView view() const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// A file's format is detected from its contents. Any fault in the file is a FormatError.

/// From a .npy file, or from a safetensors or .npz file that holds exactly one tensor.
StoredTensor read_tensor(const std::filesystem::path& path);
/// From a safetensors or .npz file.
StoredTensors read_tensors(const std::filesystem::path& path);

StoredTensor parse_npy(const Bytes& file);
StoredTensors parse_npz(const Bytes& file);
StoredTensors parse_safetensors(const Bytes& file);

/// The tensors must be row-major.
void write_safetensors(const std::filesystem::path& path,
                       std::vector<std::pair<std::string, TensorView>> tensors);

}  // namespace flambeau
