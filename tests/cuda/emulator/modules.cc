// From source to running kernels. Here, what NVRTC gives is still the source, with the name of its
// architecture before it, and loading that compiles it for the host.
#include <dlfcn.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>
#include <utility>

#include "emulator.h"
#include "memory.h"
#include "streams.h"
#include "threads.h"

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): NVIDIA names these.
struct _nvrtcProgram {
  std::string source, architecture;

  std::string cubin() const { return "// A cubin for " + architecture; }
  std::string ptx() const { return "// .target " + architecture + "\n" + source; }
};

struct CUfunc_st {
  const emulator::HostKernel* kernel;
  void (*spoil_shared_memory)();
};

struct CUmod_st {
  void* library;
  std::vector<std::unique_ptr<CUfunc_st>> functions;
};
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)

namespace emulator {
namespace {

std::vector<std::string> matches(const std::string& text, const std::regex& pattern) {
  return {std::sregex_token_iterator(text.begin(), text.end(), pattern, 1), {}};
}

/// A statement of inline PTX, as a call that has the operands in the order of the instruction.
std::string as_call(const std::string& statement) {
  static const std::regex parts(R"re(asm[^"]*"([\w.]+) ([^"]*)"(.*)\);)re"), number(R"(%(\d+))"),
      operand(R"re("[=+]?[fhr]"\(([^()]*)\))re");
  std::smatch found;
  if (!std::regex_search(statement, found, parts)) return statement;
  std::string call = found[1];
  std::ranges::replace(call, '.', '_');
  const std::vector<std::string> operands = matches(found[3], operand);
  const char* separator = "(";
  for (const std::string& position : matches(found[2], number)) {
    call += std::exchange(separator, ", ") + operands.at(std::stoul(position));
  }
  return call + ");";
}

std::string for_host(const char* source) {
  static const std::regex head(R"(^KERNEL\((\d+)\) void (\w+))");
  std::istringstream lines(source);
  std::ostringstream text, table;
  int barriers = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with("BARRIER;") && barriers++ == log().missing_barrier) continue;
    if (std::smatch found; line.starts_with("KERNEL") && std::regex_search(line, found, head)) {
      table << found.format(R"(extern "C" const auto host_$2 = describe<$2>($2, $1);)") << "\n";
    }
    text << (line.find("asm") == std::string::npos ? line : as_call(line)) << "\n";
  }
  return text.str() + table.str();
}

/// Null if the compiler fails, which has then said why.
void* compile(const char* source) {
  std::string folder = std::filesystem::temp_directory_path() / "emulator-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return nullptr;
  const std::string input = folder + "/kernels.cc", output = folder + "/kernels.so";
  std::ofstream(input) << for_host(source);
  Dl_info own{};
  dladdr(reinterpret_cast<const void*>(&compile), &own);
  const char* header = EMULATOR_SOURCE "/cuda_on_host.h";
  const std::vector<const char*> command{HOST_COMPILER,
                                         "-std=c++17",
                                         "-O1",
                                         "-march=x86-64-v3",
                                         "-ffp-contract=off",
                                         "-fno-strict-aliasing",
                                         "-w",
                                         "-shared",
                                         "-fPIC",
                                         "-Wl,-Bsymbolic",
                                         "-include",
                                         header,
                                         input.c_str(),
                                         own.dli_fname,
                                         "-o",
                                         output.c_str(),
                                         nullptr};
  pid_t child = 0;
  if (posix_spawn(&child, command[0], nullptr, nullptr, const_cast<char**>(command.data()),
                  environ) == 0) {
    waitpid(child, nullptr, 0);
  }
  void* library = dlopen(output.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::filesystem::remove_all(folder);
  return library;
}

/// Empty if a driver would refuse the launch.
std::function<void()> work_of(CUfunction function, unsigned blocks, unsigned threads,
                              void** given) {
  constexpr int kMostArguments = 4096 / 8;
  const HostKernel& kernel = *function->kernel;
  if (blocks == 0 || threads == 0 ||
      std::cmp_greater(threads, std::min(kernel.most_threads, 1024)) ||
      kernel.arguments > kMostArguments) {
    return {};
  }
  std::vector<long> arguments(kernel.arguments);
  for (int i = 0; i < kernel.arguments; ++i) std::memcpy(&arguments[i], given[i], sizeof(long));
  log().first_arguments.push_back(std::bit_cast<void*>(arguments[0]));
  return [=, &kernel] {
    for (const long argument : arguments) touch(std::bit_cast<void*>(argument));
    function->spoil_shared_memory();
    for (unsigned block = blocks; block-- > 0;) run_block(kernel, arguments.data(), block, threads);
  };
}

nvrtcResult give_size(const std::string& text, size_t* bytes) {
  *bytes = text.size() + 1;
  return NVRTC_SUCCESS;
}
nvrtcResult give(const std::string& text, char* to) {
  std::memcpy(to, text.c_str(), text.size() + 1);
  return NVRTC_SUCCESS;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 8;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const* options) {
  program->architecture = std::strchr(options[0], '=') + 1;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* bytes) { return give_size("", bytes); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* to) { return give("", to); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram p, size_t* bytes) {
  return give_size(p->cubin(), bytes);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram p, char* to) { return give(p->cubin(), to); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram p, size_t* bytes) { return give_size(p->ptx(), bytes); }
nvrtcResult nvrtcGetPTX(nvrtcProgram p, char* to) { return give(p->ptx(), to); }

// It is as a device that is newer than any that there is a cubin for.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const auto held = lock();
  if (const int status = log().status_of_loading) return static_cast<CUresult>(status);
  const auto* text = static_cast<const char*>(image);
  if (!std::string_view(text).starts_with("// .target sm_80")) {
    ++log().refused_images;
    return static_cast<CUresult>(log().status_of_foreign_image);
  }
  void* library = compile(text);
  if (library == nullptr) return CUDA_ERROR_INVALID_SOURCE;
  *module = new CUmod_st{library};
  return in_context();
}
CUresult cuModuleUnload(CUmodule module) {
  const auto held = lock();
  dlclose(module->library);
  delete module;
  return in_context();
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const CUfunc_st found{
      static_cast<const HostKernel*>(dlsym(module->library, ("host_" + std::string(name)).c_str())),
      reinterpret_cast<void (*)()>(dlsym(module->library, "spoil_shared_memory"))};
  *function = module->functions.emplace_back(std::make_unique<CUfunc_st>(found)).get();
  return found.kernel == nullptr ? CUDA_ERROR_NOT_FOUND : in_context();
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** given, void**) {
  const auto held = lock();
  ++log().kernels;
  const std::function<void()> work = work_of(function, blocks, threads, given);
  return work ? enqueue(stream, work) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* given) {
  const auto held = lock();
  const CUDA_KERNEL_NODE_PARAMS& p = *given;
  const bool is_plain = p.gridDimY * p.gridDimZ * p.blockDimY * p.blockDimZ == 1 &&
                        p.extra == nullptr && p.kern == nullptr && p.ctx == nullptr;
  const std::function<void()> work = work_of(p.func, p.gridDimX, p.blockDimX, p.kernelParams);
  return work && is_plain ? add_node(node, graph, {dependencies, count}, work)
                          : CUDA_ERROR_INVALID_VALUE;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
