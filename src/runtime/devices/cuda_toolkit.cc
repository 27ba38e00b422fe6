#include "runtime/devices/cuda_toolkit.h"

#include <dlfcn.h>

#include <cstdlib>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {
namespace {

/// The major versions to try: the newest first, unless this machine's driver is too old for it.
Ints cuda_releases() {
  constexpr int kDriverFor13 = 13'000;
  int version = kDriverFor13;
  if (void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) {
    int (*ask)(int*) = SharedLibrary::Symbol{dlsym(driver, "cuDriverGetVersion")};
    if (ask != nullptr) ask(&version);
  }
  return version >= kDriverFor13 ? Ints{13, 12} : Ints{12, 13};
}

/// The folders to search. The first is empty, which stands for the loader's own search path.
std::vector<std::filesystem::path> cuda_folders() {
  const char* named = std::getenv("CUDA_HOME");
  const std::filesystem::path home = named == nullptr ? "/usr/local/cuda" : named;
  std::vector<std::filesystem::path> folders{{}, home / "lib64", home / "lib"};
  // In a wheel this code is in site-packages/flambeau/lib, and NVIDIA's is in site-packages/nvidia.
  Dl_info own{};
  if (dladdr(reinterpret_cast<const void*>(&cuda_releases), &own) == 0) return folders;
  const auto packages = std::filesystem::path(own.dli_fname).parent_path() / "../../nvidia";
  for (const char* package : {"cu13", "cuda_nvrtc", "cublas"}) {
    folders.push_back(packages / package / "lib");
  }
  return folders;
}

}  // namespace

SharedLibrary open_cuda_library(const std::string& name) {
  const std::vector<std::string> files =
      mapped(cuda_releases(), [&](int64_t major) { return cat("lib", name, ".so.", major); });
  std::vector<std::string> paths;
  // A library that is already loaded, for example by PyTorch, is known to suit the driver.
  for (const std::string& file : files) {
    if (dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr) paths.push_back(file);
  }
  for (const std::string& file : files) {
    for (const std::filesystem::path& folder : cuda_folders()) paths.push_back(folder / file);
  }
  return {paths,
          "install PyTorch for CUDA beside Flambeau, or name the folder of a CUDA toolkit, 12 or "
          "13, in CUDA_HOME"};
}

}  // namespace flambeau
