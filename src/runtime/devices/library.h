// Native code, loaded from memory.
#pragma once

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

/// For KernelArguments.
const MathCall* math_table();

}  // namespace flambeau
