// A loaded artifact. The C++ classes of the runtime are internal: include/flambeau/flambeau.h is
// its public face.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include <map>
#include "format/container.h"

#include "runtime/callees.h"

namespace flambeau {

/// Immutable, so any number of sessions on any threads may share it.
class Model {
 public:
  /// Zero threads means as many as the process can keep busy.
  Model(Bytes file, int threads);
  static std::shared_ptr<const Model> load(const std::filesystem::path& path, int threads);

  const Bytes& file() const { return file_; }
  const stored::Artifact& header() const { return header_; }
  /// The one that this processor runs.
  const stored::Variant& variant() const { return variant_; }
  const stored::Function& function(int position = 0) const {
    return *variant_.functions()->Get(position);
  }
  /// Throws an InputError if none has that name.
  int find_function(std::string_view name) const;
  std::string_view weight(int position) const {
    return locate(file_, *header_.weights()->Get(position));
  }
  KernelFunction kernel(int position) const { return kernels_[position]; }
  const Callee& callee(const stored::Call& call) const { return callees_.at(&call); }
  int threads() const { return threads_; }
  bool has_state() const { return header_.states()->size() != 0; }

 private:
  Bytes file_;
  const stored::Artifact& header_;
  const stored::Variant& variant_;
  int threads_;
  Library library_;
  std::vector<KernelFunction> kernels_;
  std::map<const stored::Call*, Callee> callees_;
};

}  // namespace flambeau
