// Language models need tokenizers, templates and HTTP, so their commands run in the Python package.
#pragma once

#include <span>
#include <string>

namespace flambeau {

/// Whether this is a folder, a GGUF file, or what could be a name on the Hugging Face hub.
bool names_a_checkpoint(const std::string& model);

/// Replaces this process with Python. `arguments` are those after the program's name.
[[noreturn]] void hand_over_to_python(std::span<char* const> arguments);

}  // namespace flambeau
