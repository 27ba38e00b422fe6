// Chooses a format for each layer. Layers' errors are nearly independent, so their squares add up.
// The search starts from the most exact formats, and keeps making the change that saves the most
// for the error that it adds.
#pragma once

#include "passes/passes.h"

namespace flambeau {

using LayerSet = std::vector<QuantisableLayer>;

/// The sets of layers that are tried together, and get one format. There are about `most` of them,
/// which bounds the time that a deep model takes. A set has consecutive layers of one shape, and
/// all the layers that share a weight. A layer that may not run is never grouped.
std::vector<LayerSet> layer_sets(const LayerSet& layers, int64_t most);

/// One format for a set. The cost may be time or size.
struct Candidate {
  double cost, squared_error;
};

/// A position in each set's candidates, with the sums over the chosen ones.
struct Selection : Candidate {
  Ints positions;
};

/// The selections that the search goes through. It starts with the first candidate of each set.
std::vector<Selection> narrowing_steps(const std::vector<std::vector<Candidate>>& sets);

}  // namespace flambeau
