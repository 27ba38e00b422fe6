// Compiles CUDA C with NVIDIA's run-time compiler.
#include <array>
#include <future>

#include "base/containers.h"
#include "base/error.h"
#include "codegen/gpu.h"
#include "runtime/devices/cuda_toolkit.h"

namespace flambeau {
namespace {

/// For any other later GPU, the driver compiles the PTX of the last of these.
constexpr std::array kArchitectures{"sm_120", "sm_100", "sm_90", "sm_80"};
/// The first two architectures need this release of NVRTC.
constexpr std::pair kFirstForBlackwell{12, 8};
/// From this release on, NVRTC uses the driver's cache, and a cache hit leaves the log empty.
constexpr std::pair kFirstWithCache{12, 9};

struct Nvrtc {
  /// One output of an NVRTC program: its log, cubin or PTX.
  struct Part {
    int (*size)(void*, size_t*);
    int (*read)(void*, char*);

    std::string of(void* program) const {
      size_t bytes = 0;
      size(program, &bytes);
      std::string contents(bytes, '\0');
      read(program, contents.data());
      return contents;
    }
    std::string text_of(void* program) const {
      const std::string contents = of(program);
      return contents.substr(0, contents.find('\0'));
    }
  };

  SharedLibrary library = open_cuda_library("nvrtc");

  int (*create)(void**, const char* source, const char* name, int headers, const char* const*,
                const char* const*) = library["nvrtcCreateProgram"];
  int (*destroy)(void**) = library["nvrtcDestroyProgram"];
  int (*compile)(void*, int, const char* const* options) = library["nvrtcCompileProgram"];
  Part log{library["nvrtcGetProgramLogSize"], library["nvrtcGetProgramLog"]};
  Part cubin{library["nvrtcGetCUBINSize"], library["nvrtcGetCUBIN"]};
  Part ptx{library["nvrtcGetPTXSize"], library["nvrtcGetPTX"]};
  int (*get_version)(int* major, int* minor) = library["nvrtcVersion"];
  std::pair<int, int> version;

  Nvrtc() {
    get_version(&version.first, &version.second);
    // NVRTC opens its builtins library by name, without a path. Loading the library first lets that
    // succeed, wherever the file is.
    const std::string builtins = cat("libnvrtc-builtins.so.", version.first, ".", version.second);
    SharedLibrary({library.folder() / builtins, builtins}, "NVRTC needs that beside it");
  }
};

struct Compiled {
  std::string cubin, ptx, log;
};

Compiled compile_for(const Nvrtc& nvrtc, const std::string& source, const char* architecture,
                     bool needs_log) {
  void* program = nullptr;
  require(nvrtc.create(&program, source.c_str(), "kernels.cu", 0, nullptr, nullptr) == 0,
          "NVRTC cannot start");
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, nvrtc.destroy);
  const std::string choice = cat("--gpu-architecture=", architecture);
  // Only the IR's explicit FMAs are fused.
  std::vector options{choice.c_str(), "--fmad=false", "--disable-warnings", "--ptxas-options=-v"};
  if (needs_log && nvrtc.version >= kFirstWithCache) options.push_back("--no-cache");
  const int status = nvrtc.compile(program, static_cast<int>(options.size()), options.data());
  require(status == 0, "NVRTC cannot compile the model's code:\n", nvrtc.log.text_of(program));
  return {nvrtc.cubin.of(program), nvrtc.ptx.text_of(program), nvrtc.log.text_of(program)};
}

std::vector<Compiled> compile_for_all(const std::string& source, bool needs_log) {
  static const Nvrtc nvrtc;
  auto pending =
      mapped(std::span(kArchitectures).subspan(nvrtc.version < kFirstForBlackwell ? 2 : 0),
             [&](const char* architecture) {
               return std::async([&, architecture] {
                 return compile_for(nvrtc, source, architecture, needs_log);
               });
             });
  std::vector<Compiled> all;
  all.reserve(pending.size());
  for (std::future<Compiled>& each : pending) all.push_back(each.get());
  return all;
}

}  // namespace

std::vector<std::string> compile_for_gpu(std::span<const Kernel> kernels, const Target& target) {
  const auto [source, needs_true_float64] = gpu_source(kernels, target);
  if (target.backend == Backend::OpenCl) {
    if (needs_true_float64) return {source};
    return {source, gpu_source(kernels, target, /*soft_float=*/true).text};
  }
  const std::vector<Compiled> all = compile_for_all(source, /*needs_log=*/false);
  return joined(mapped(all, [](const Compiled& each) { return each.cubin; }), {all.back().ptx});
}

std::string ptx_listing(std::span<const Kernel> kernels, const Target& target) {
  const std::vector<Compiled> all =
      compile_for_all(gpu_source(kernels, target).text, /*needs_log=*/true);
  return cat("/*\n", join(all, "\n", [](const Compiled& each) { return each.log; }), "*/\n",
             all.back().ptx);
}

}  // namespace flambeau
