// What a user chooses about a compilation. Each option is parsed once, into its type.
#pragma once

#include "base/progress.h"
#include "base/quantisation.h"
#include "base/target.h"
#include "schedule/tuning_records.h"

namespace flambeau {

namespace stored {
struct GenerationT;
}

/// What contractions may round their operands to, under PyTorch's names.
struct Precision {
  enum class Level : uint8_t { Highest, High, Medium };

  Level matmul = Level::Highest, conv = Level::Highest;
  std::string policy = "highest";  ///< The user's text, which the artifact records.

  bool is_highest() const { return matmul == Level::Highest && conv == Level::Highest; }
};

/// `Size` stores each weight once. `Speed` also stores the Winograd transforms of filters.
enum class Prefer : uint8_t { Speed, Size };

/// From one level, or a list such as "matmul=high,conv=highest".
Precision parse_precision(const std::string& policy);
/// An empty name stands for none.
std::optional<Quantisation> parse_quantisation(const std::string& name);
Prefer parse_prefer(const std::string& name);

struct ErrorBudget {
  double allowed, measured;
};

struct CompileOptions {
  std::vector<Target> targets = parse_targets("host");
  Precision precision = {};
  /// No optimisation, and the reference schedule: slow, and the oracle for everything else.
  bool reference = false;
  TuningRecords tuning = {};
  /// Stores weights as integers, which changes the results a little.
  std::optional<Quantisation> quantize = std::nullopt;
  /// Patterns for the names of modules whose weights stay floats.
  std::vector<std::string> keep = {};
  Prefer prefer = Prefer::Speed;
  /// The contents of object files, with the C functions that the program calls.
  std::vector<std::string> objects = {};
  Progress progress = {};
  /// Bytes to store with the model, by name.
  std::map<std::string, std::string> assets = {};
  /// Set for a language model.
  std::shared_ptr<const stored::GenerationT> generation = nullptr;
  /// Set by `compile_within`, for the file to record.
  std::optional<ErrorBudget> error = std::nullopt;
};

}  // namespace flambeau
