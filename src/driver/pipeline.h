// The compiler, from a module to an artifact.
#pragma once

#include <filesystem>
#include <span>

#include "driver/options.h"
#include "graph/ir.h"

namespace flambeau {

struct ModulePatterns;
struct QuantisePlan;

enum class Stage : uint8_t { Imported, Graph, Loops, Llvm, Source, Assembly };

bool is_onnx_model(const std::filesystem::path& path);
/// Reads a .pt2 archive, an ONNX model or a file of text IR. `examples` has likely shapes for an
/// ONNX model's inputs. The other kinds have examples of their own.
Module read_module(const std::filesystem::path& path, const Shapes& examples = {});
/// A module with the inputs of a .pt2 archive or an ONNX model, which computes nothing.
Module read_signature(const std::filesystem::path& path, const Shapes& examples = {});

/// Runs the passes, which turn any module into one of kernel launches. If `last` names a pass, it
/// stops after the last run of that pass.
Module optimise(Module module, const CompileOptions& options, std::string_view last = {});

/// Only the passes before quantising. `apart` is as for `merge_projections`.
Module simplify(Module module, const CompileOptions& options, const ModulePatterns& apart);
QuantisePlan quantise_plan(const CompileOptions& options);

/// Runs the passes on an initialiser: a part of `prepare`, which runs once on a CPU.
Module fuse_initialiser(Module initialiser);
/// The targets that the optimised modules get code for. A target with AMX is left out if no kernel
/// would use the tiles, and the same target without AMX is among the others.
std::vector<Target> useful_targets(std::span<const Module> modules, const CompileOptions& options);
/// The modules must have been through `optimise`.
void write_artifact(std::span<const Module> modules, const CompileOptions& options,
                    OutputFile& file);

/// Writes the whole artifact to `file`.
void compile(Module module, const CompileOptions& options, OutputFile& file);
/// Each module becomes a method. They share the constants and the state that they have in common.
void compile(std::vector<Module> modules, const CompileOptions& options, OutputFile& file);
/// The two halves of that. The first checks the options, and finds the weights that are shared.
void link_methods(std::span<Module> modules, const CompileOptions& options);
void compile_linked(std::vector<Module> modules, const CompileOptions& options, OutputFile& file);

/// What to tell the user if the artifact is far larger than the model's weights, and `Prefer::Size`
/// would shrink it. Otherwise empty.
std::string note_on_growth(const Bytes& artifact, const CompileOptions& options);

/// The program as it stands at a stage, for the first target.
std::string listing(Module module, const CompileOptions& options, Stage stage);

}  // namespace flambeau
