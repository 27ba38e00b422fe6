// What the commands share in reading their options.
#pragma once

#include <CLI/CLI.hpp>

#include "driver/options.h"

namespace flambeau {

CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& purpose,
                      const std::string& example);

/// Returns a function that gives the options, once the command line has been parsed.
std::function<CompileOptions()> add_compiler_options(CLI::App& command);

/// A validator for NAME=VALUE.
std::string is_assignment(const std::string& text);

/// Throws if writing `output` would replace `model`.
void require_distinct(const std::string& input, const std::string& output);

}  // namespace flambeau
