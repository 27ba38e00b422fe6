#include "cli/python.h"

#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {

bool names_a_checkpoint(const std::string& model) {
  const std::filesystem::path path(model);
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return true;
  if (std::filesystem::exists(path, ignored)) {
    std::string magic(4, ' ');
    if (std::filesystem::is_regular_file(path, ignored)) std::ifstream(path).read(magic.data(), 4);
    return magic == "GGUF";
  }
  // A mistyped path gets an error of its own, and is not sent to the hub.
  constexpr std::array<std::string_view, 7> kEndings{".pt2", ".ir",   ".flam",       ".pt",
                                                     ".pth", ".onnx", ".safetensors"};
  return !model.empty() && std::isalnum(static_cast<unsigned char>(model[0])) != 0 &&
         model.find('=') == std::string::npos && !contains(kEndings, path.extension().string());
}

void hand_over_to_python(std::span<char* const> arguments) {
  // The current folder leaves Python's path, so that no file there can pose as a module.
  std::string script = R"(import sys
sys.path[:] = filter(None, sys.path)
try:
    from flambeau.llm._command import run
except ImportError as error:
    sys.exit(f"flambeau: this needs Flambeau's Python package in {sys.executable}: {error}")
sys.exit(run(sys.argv.pop(1))))";
  const char* chosen = std::getenv("FLAMBEAU_PYTHON");
  std::string python = chosen != nullptr && *chosen != 0 ? chosen : FLAMBEAU_DEFAULT_PYTHON;
  std::string flag = "-c";
  std::vector<char*> command{python.data(), flag.data(), script.data()};
  command.insert(command.end(), arguments.begin(), arguments.end());
  command.push_back(nullptr);
  sigset_t none;  // Python would inherit the signals that clean_up_on_signals has blocked.
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  execvp(command[0], command.data());
  throw Error(cat("language models need Python, but ", python,
                  " does not start: ", std::strerror(errno), "; name another in FLAMBEAU_PYTHON"));
}

}  // namespace flambeau
