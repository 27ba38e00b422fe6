#include "tools/quantise/search.h"

#include <cfloat>
#include <cmath>

namespace flambeau {

std::vector<LayerSet> layer_sets(const LayerSet& layers, int64_t most) {
  Values weights;
  ValueSet nested;
  for (const QuantisableLayer& layer : layers) {
    if (!contains(weights, layer.weight)) weights.push_back(layer.weight);
    if (layer.is_nested) nested.insert(layer.weight);
  }
  const int64_t together = (std::ssize(weights) + most - 1) / most;
  std::vector<Values> alike;
  ByValue<size_t> set_of;
  for (const Value& weight : weights) {
    const auto has_room = [&](const Values& set) {
      return set[0].type() == weight.type() && std::ssize(set) < together &&
             !nested.contains(set[0]) && !nested.contains(weight);
    };
    const size_t position = std::ranges::find_if(alike, has_room) - alike.begin();
    alike.resize(std::max(alike.size(), position + 1));
    alike[position].push_back(weight);
    set_of.emplace(weight, position);
  }
  std::vector<LayerSet> sets(alike.size());
  for (const QuantisableLayer& layer : layers) sets[set_of.at(layer.weight)].push_back(layer);
  return sets;
}

std::vector<Selection> narrowing_steps(const std::vector<std::vector<Candidate>>& sets) {
  std::vector<Selection> steps;
  for (Ints positions(sets.size());;) {
    Selection& now = steps.emplace_back(Candidate{0, 0}, positions);
    double best_gain = 0;
    for (size_t set = 0; set < sets.size(); ++set) {
      const Candidate& chosen = sets[set][now.positions[set]];
      now.cost += chosen.cost;
      now.squared_error += chosen.squared_error;
      for (const int64_t position : sequence(0, std::ssize(sets[set]))) {
        const Candidate& other = sets[set][position];
        const double gain = (chosen.cost - other.cost) /
                            std::max<double>(other.squared_error - chosen.squared_error, FLT_MIN);
        if (gain <= best_gain || std::isnan(gain)) continue;
        best_gain = gain;
        positions = with(now.positions, static_cast<int64_t>(set), position);
      }
    }
    if (best_gain == 0) return steps;
  }
}

}  // namespace flambeau
