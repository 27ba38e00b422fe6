#include "base/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "base/error.h"

namespace flambeau {

SharedLibrary::SharedLibrary(const std::vector<std::string>& paths, const std::string& advice) {
  std::string first_failure;
  for (const std::string& path : paths) {
    path_ = path;
    handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (first_failure.empty()) first_failure = dlerror();
  }
  throw UnsupportedError(cat(first_failure, "; ", advice));
}

std::filesystem::path SharedLibrary::folder() const {
  const link_map* loaded = nullptr;
  invariant(dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0);
  return std::filesystem::path(loaded->l_name).parent_path();
}

SharedLibrary::Symbol SharedLibrary::operator[](const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw UnsupportedError(cat(path_, " is too old: it lacks ", name));
  return {address};
}

}  // namespace flambeau
