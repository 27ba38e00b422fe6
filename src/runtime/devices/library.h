// Native code: a shared object in memory, or kernels that are linked into the program.
#pragma once

#include <map>

#include "abi/embedded.h"
#include "abi/kernel.h"
#include "runtime/devices/device.h"

namespace flambeau {

class Library : public Program {
 public:
  explicit Library(std::string_view shared_object);

  void* find(const char* name) override { return address_of(name); }
  KernelFunction kernel(const char* name) const {
    return reinterpret_cast<KernelFunction>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  std::shared_ptr<void> handle_;
};

class LinkedKernels : public Program {
 public:
  /// Those of `kernels` that are for `target`.
  LinkedKernels(std::span<const EmbeddedKernel> kernels, std::string_view target);

  void* find(const char* name) override;

 private:
  std::map<std::string_view, void*> addresses_;
};

/// For KernelArguments.
const MathCall* math_table();

}  // namespace flambeau
