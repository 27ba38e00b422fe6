// The compiler, from a module to an artifact.
#pragma once

#include <filesystem>
#include <span>

#include "base/progress.h"
#include "base/target.h"
#include "graph/ir.h"
#include "schedule/tuning_records.h"

namespace flambeau {

namespace stored {
struct GenerationT;
}

struct CompileOptions {
  std::vector<Target> targets = parse_targets("host");
  /// See driver/precision.h. It is recorded in the artifact.
  std::string precision = "highest";
  /// No optimisation, and the reference schedule: slow, and the oracle for everything else.
  bool reference = false;
  TuningRecords tuning = {};
  /// A name from passes/quantise/schemes.cc stores weights as integers, which changes the results a
  /// little.
  std::string quantize = {};
  /// Patterns for the names of modules whose weights stay floats.
  std::vector<std::string> keep = {};
  /// "size" stores each weight once, where "speed" also stores Winograd's transforms of filters.
  std::string prefer = "speed";
  /// The contents of object files, with the C functions that the program calls.
  std::vector<std::string> objects = {};
  Progress progress = {};
  /// Bytes to store with the model, by name.
  std::map<std::string, std::string> assets = {};
  /// Set for a language model.
  std::shared_ptr<const stored::GenerationT> generation = nullptr;
};

enum class Stage : uint8_t { Imported, Graph, Loops, Llvm, Source, Assembly };

/// Reads a .pt2 archive or a file of text IR.
Module read_module(const std::filesystem::path& path);

/// From any module to one of kernel launches.
Module optimise(Module module, const CompileOptions& options);

/// The same for an initialiser: a part of `prepare`, which runs once on a CPU.
Module fuse_initialiser(Module initialiser);
/// From modules of kernel launches.
void write_artifact(std::span<const Module> modules, const CompileOptions& options,
                    OutputFile& file);

/// Writes the whole artifact to `file`.
void compile(Module module, const CompileOptions& options, OutputFile& file);
/// Each module becomes a method. They share the constants and the state that they have in common.
void compile(std::vector<Module> modules, const CompileOptions& options, OutputFile& file);

/// The program as it stands at a stage, for the first target.
std::string listing(Module module, const CompileOptions& options, Stage stage);

}  // namespace flambeau
