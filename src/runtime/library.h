// Native code, loaded from memory.
#pragma once

#include "base/file.h"
#include "format/kernel_abi.h"

namespace flambeau {

class Library {
 public:
  explicit Library(std::string_view shared_object);

  /// Valid while this object lives. Throws a FormatError if there is none of that name.
  void* address_of(const char* name) const;
  KernelFunction find(const char* name) const {
    return reinterpret_cast<KernelFunction>(address_of(name));
  }

 private:
  /// Kept open: the loader knows the library by this file's path, which must not come round again.
  OutputFile file_;
  std::shared_ptr<void> handle_;
};

}  // namespace flambeau
