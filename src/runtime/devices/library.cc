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
  if (handle == nullptr) throw Error(cat("cannot load the model's code: ", dlerror()));
  handle_ = {handle, dlclose};
}

void* Library::address_of(const char* name) const {
  void* address = dlsym(handle_.get(), name);
  if (address == nullptr) throw FormatError(cat("the model's code lacks ", name));
  return address;
}

const MathCall* math_table() {
  static const std::vector<MathCall> table =
      mapped(math_library(), [](const MathFunction& f) { return f.call; });
  return table.data();
}

}  // namespace flambeau
