// A loaded artifact. The runtime's C++ classes are internal: the public API is
// include/flambeau/flambeau.h.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "abi/container.h"
#include "abi/embedded.h"
#include "runtime/vm/callees.h"

namespace flambeau {

/// A model's code and weights, on the device that runs it.
class Resident {
 public:
  /// Throws an UnsupportedError if this machine cannot run the variant. A CPU's code is that of
  /// `embedded` if that is not null, and otherwise the file's.
  Resident(const Bytes& file, const stored::Artifact& header, const stored::Variant& variant,
           const FlambeauEmbeddedModel* embedded);
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  ~Resident();

  Device& device() const { return device_; }
  void* weight(size_t position) const { return weights_[position]; }
  void* kernel(int position) const { return kernels_[position]; }
  /// The kernel of abi/kernel.h that copies between any strides, or null.
  void* copier() const { return copier_; }
  const Callee& callee(const stored::Call& call) const { return callees_.at(&call); }

 private:
  void place(std::string_view weight);

  Device& device_;
  std::unique_ptr<Program> library_, device_code_;
  std::vector<Allocation> uploaded_;
  std::vector<void*> weights_, kernels_;
  void* copier_ = nullptr;
  std::map<const stored::Call*, Callee> callees_;
};

struct LoadOptions {
  int threads = 0;
  bool verify = true;  ///< Whether to verify the weights' checksums.
  /// Whether to map the file, so that processes share the weights. It must then not be modified.
  bool mmap = false;
};

/// Immutable, so any number of sessions on any threads may share it.
class Model {
 public:
  /// Zero threads means as many as the process can keep busy. A model needs no device until it
  /// runs, so one for another machine can be compiled and saved.
  Model(Bytes file, int threads, const FlambeauEmbeddedModel* embedded = nullptr);
  /// These also load the code and the weights onto the device.
  static std::shared_ptr<const Model> load(const std::filesystem::path& path,
                                           const LoadOptions& options);
  static std::shared_ptr<const Model> load(Bytes file, const LoadOptions& options,
                                           const FlambeauEmbeddedModel* embedded = nullptr);

  void verify_weights() const { flambeau::verify_weights(file_, header_); }

  const Bytes& file() const { return file_; }
  const stored::Artifact& header() const { return header_; }
  /// The best variant that this processor can run, or else the least demanding one.
  const stored::Variant& variant() const { return variant_; }
  const stored::Function& function(int position = 0) const {
    return *variant_.functions()->Get(position);
  }
  /// Throws an InputError if none has that name.
  int find_function(std::string_view name) const;
  std::optional<std::string_view> asset(std::string_view name) const;
  const Resident& resident() const;
  int threads() const { return threads_; }
  bool has_state() const { return header_.states()->size() != 0; }

 private:
  Bytes file_;
  const stored::Artifact& header_;
  const stored::Variant& variant_;
  int threads_;
  const FlambeauEmbeddedModel* embedded_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<const Resident> resident_;
};

bool draws_random_numbers(const stored::Function& function);

}  // namespace flambeau
