#include "runtime/devices/library.h"

#include <dlfcn.h>

#include "abi/math_library.h"
#include "base/containers.h"
#include "base/error.h"
#include "base/file.h"

namespace flambeau {

Library::Library(std::string_view shared_object) {
  OutputFile file;
  file.append(shared_object);
  void* handle = dlopen(file.handle_path().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    throw Error(cat("cannot load the model's code: ", dlerror(),
                    "; that needs /proc, unless the model is linked in with --emit object"));
  }
  handle_ = {handle, dlclose};
}

void* Library::address_of(const char* name) const {
  void* address = dlsym(handle_.get(), name);
  if (address == nullptr) throw FormatError(cat("the model's code lacks ", name));
  return address;
}

LinkedKernels::LinkedKernels(std::span<const EmbeddedKernel> kernels, std::string_view target) {
  for (const EmbeddedKernel& kernel : kernels) {
    if (kernel.target == target) addresses_.emplace(kernel.name, kernel.address);
  }
}

void* LinkedKernels::find(const char* name) {
  const auto found = addresses_.find(name);
  if (found == addresses_.end()) throw FormatError(cat("the model's code lacks ", name));
  return found->second;
}

const MathCall* math_table() {
  static const std::vector<MathCall> table =
      mapped(math_library(), [](const MathFunction& f) { return f.call; });
  return table.data();
}

}  // namespace flambeau
