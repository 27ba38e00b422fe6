#include "tools/quantise/calibrate.h"

#include <cmath>

#include "tools/quantise/search.h"
#include "tools/quantise/trials.h"

namespace flambeau {
namespace {

/// The most bits that the codes have on average.
constexpr double kMeanBits = 4.2;
/// The squared error of six-bit codes, relative to that of four-bit ones.
constexpr double kErrorOfSixBits = 0.11;
constexpr int64_t kMostCalibratedSets = 48;
/// It is faster than floats and half as large, and its own error cancels in each comparison.
constexpr Quantisation kStandIn = Quantisation::Int8;

std::vector<Rounded> choose_widths(Trials& trials, const FormatPair& formats) {
  LayerSet layers = trials.layers();
  std::erase_if(layers, std::mem_fn(&QuantisableLayer::is_table));
  if (layers.empty()) return {};
  trials.calibrate(layers, kStandIn);
  std::vector<Rounded> entries =
      mapped(layer_sets(layers, kMostCalibratedSets),
             [&](const LayerSet& set) { return Rounded{set, formats.storing("normal4")}; });
  const std::vector<double> errors = trials.errors_alone(entries, kStandIn);
  double all_weights = 0;
  const auto candidates = mapped(sequence(0, std::ssize(entries)), [&](int64_t i) {
    ValueSet seen;
    double weights = 0;
    for (const QuantisableLayer& layer : entries[i].layers) {
      if (seen.insert(layer.weight).second) {
        weights += static_cast<double>(constant(element_count(layer.weight.shape())));
      }
    }
    all_weights += weights;
    const double squared = std::pow(std::min(errors[i], 1e3), 2);  // It may be infinite.
    return std::vector<Candidate>{{6 * weights, squared * kErrorOfSixBits}, {4 * weights, squared}};
  });
  const std::vector<Selection> steps = narrowing_steps(candidates);
  // The steps are undone from the last on, wherever the bits allow it.
  double bits_left = (kMeanBits - 4) * all_weights;
  for (size_t step = steps.size() - 1; step > 0; --step) {
    const Ints &narrow = steps[step].positions, &wide = steps[step - 1].positions;
    const double bits = steps[step - 1].cost - steps[step].cost;
    if (bits > bits_left) continue;
    bits_left -= bits;
    entries[std::ranges::mismatch(narrow, wide).in1 - narrow.begin()].formats =
        formats.storing("i6");
  }
  return entries;
}

}  // namespace

void compile_calibrated(std::vector<Module> modules, const CompileOptions& options,
                        const Samples& samples, OutputFile& file) {
  if (!options.quantize || !has_four_bits(*options.quantize)) {
    throw InputError("samples are for max_error, or for quantising to int4 or w4a8");
  }
  Trials trials(std::move(modules), options, samples, {options.keep});
  const FormatPair formats = formats_for(*options.quantize, options.targets);
  compile_linked(trials.rounded(choose_widths(trials, formats)), options, file);
}

}  // namespace flambeau
