// `flambeau compile`
#pragma once

#include <CLI/CLI.hpp>
#include <span>

namespace flambeau {

/// `arguments` are the whole command's, after the program's name.
void add_compile(CLI::App& app, std::span<char* const> arguments);

}  // namespace flambeau
