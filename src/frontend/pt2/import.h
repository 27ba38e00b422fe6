// From a program exported by PyTorch to graph IR.
#pragma once

#include "frontend/aten/converter.h"
#include "frontend/pt2/program.h"
#include "graph/probe.h"

namespace flambeau {

/// Throws one Obstructed error that lists every obstacle. If `probes` is set, it receives the value
/// of each tensor that PyTorch names.
Module import_program(const pt2::Program& program, const CustomOperators& custom = {},
                      Probes* probes = nullptr);
/// A module with the program's inputs, which computes nothing.
Module import_signature(pt2::Program program);

/// `op` is as in "aten.add.Tensor".
bool is_supported(const std::string& op);
/// The operators of the program that are needed and have no converter, as "aten.name.overload".
std::vector<std::string> missing_operators(const pt2::Program& program);

}  // namespace flambeau
