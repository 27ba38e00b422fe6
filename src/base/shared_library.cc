#include "base/shared_library.h"

#include <dlfcn.h>

#include <cstdlib>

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

SharedLibrary SharedLibrary::of_cuda_toolkit(const std::string& name) {
  const char* home = std::getenv("CUDA_HOME");
  std::vector<std::string> paths;
  for (const std::string& folder :
       {std::string(), cat(home == nullptr ? "/usr/local/cuda" : home, "/lib64/")}) {
    for (const int major : {13, 12}) paths.push_back(cat(folder, "lib", name, ".so.", major));
  }
  return {
      paths,
      "install the CUDA toolkit, 12 or 13, and name its folder in CUDA_HOME or LD_LIBRARY_PATH"};
}

SharedLibrary::Symbol SharedLibrary::operator[](const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw UnsupportedError(cat(path_, " is too old: it lacks ", name));
  return {address};
}

}  // namespace flambeau
