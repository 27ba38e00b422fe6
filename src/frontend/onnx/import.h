// From an ONNX model to graph IR.
#pragma once

#include "frontend/obstacles.h"
#include "frontend/onnx/model.h"
#include "graph/ir.h"

namespace flambeau::onnx {

inline constexpr int64_t kNewestOpset = 29;

/// Thrown if every obstacle would go with example shapes: an input has no declared rank, or a size
/// decides something that must be fixed.
struct NeedsShapes : Obstructed {
  using Obstructed::Obstructed;
};

/// Throws one Obstructed error that lists every obstacle. `examples` has likely shapes for some of
/// the inputs. They guide the schedules, and sizes stay dynamic wherever the model allows it.
Module import_model(const Model& model, const Shapes& examples = {});
/// A module with the model's inputs, which computes nothing.
Module import_signature(Model model, const Shapes& examples = {});

/// The names of the operators that have converters, sorted.
std::vector<std::string> supported_operators();

}  // namespace flambeau::onnx
