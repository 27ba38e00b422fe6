#include "tools/quantise/budget.h"

#include <cmath>

#include "passes/lower/layer.h"
#include "passes/lower/winograd.h"
#include "tools/quantise/search.h"
#include "tools/quantise/trials.h"

namespace flambeau {
namespace {

constexpr int64_t kMostBudgetedSets = 64;
/// A format is only tried if it takes at most this share of the time of each more exact one.
constexpr double kWorthTrying = 0.9;

/// From the most exact to the least.
std::vector<FormatPair> formats_to_try(std::span<const Target> targets) {
  using enum Quantisation;
  const auto of = [&](Quantisation quantize) { return formats_for(quantize, targets); };
  std::vector all{of(Int16), of(Int8), of(W8A8), of(Int4).storing("normal4"), of(W4A8)};
  const NumberFormat* halves = &number_format("bf16x2");
  return targets[0].has_amx() ? inserted(all, 1, {halves, halves}) : all;
}

/// An estimate of a layer's time, in float32 multiply-adds. Without formats, it is not quantised.
double time_of(const QuantisableLayer& quantisable, const std::optional<FormatPair>& formats,
               const QuantisePlan& plan, const Target& target) {
  constexpr double kReadingAByte = 3, kRoundingAnActivation = 12, kWinogradShare = 0.45;
  if (quantisable.node.is<Map>()) return 0;
  const Layer layer = Layer::of(quantisable.node);
  const auto size = [](const Shape& shape) {
    return static_cast<double>(guess(element_count(shape)));
  };
  const double rows = size(layer.im2col.pixels()), experts = size(layer.experts());
  const double for_row = size(layer.weight.shape()) / experts;
  const bool by_winograd = (formats ? plan.winograd_side(layer, quantisable.weight, *formats)
                                    : winograd_side(layer.im2col.conv(), quantisable.weight,
                                                    layer.im2col.pixels())) != 0;
  const double product = by_winograd ? kWinogradShare
                         : formats   ? cost_of_product(*formats, target)
                                     : 1;
  const int64_t bits = formats ? formats->weights->bits() : 8 * size_of(quantisable.weight.dtype());
  return rows * for_row * product +
         std::min(rows, experts) * for_row * static_cast<double>(bits) / 8 * kReadingAByte +
         (formats ? size(layer.data.shape()) * kRoundingAnActivation : 0);
}

class Budget {
 public:
  Budget(Trials& trials, std::span<const Target> targets) : trials_(trials) {
    for (const LayerSet& set : layer_sets(trials.layers(), kMostBudgetedSets)) add(set, targets);
    LayerSet narrowest;
    for (const Rounded& entry : entries_) {
      if (entry.formats.rotation == Rotation::Fine) narrowest = joined(narrowest, entry.layers);
    }
    if (!narrowest.empty()) trials.calibrate(narrowest, std::nullopt);
    const std::vector<double> errors = trials.errors_alone(entries_, std::nullopt);
    auto error = errors.begin();
    for (std::vector<Candidate>& set : candidates_) {
      for (Candidate& each : std::span(set).subspan(1)) each.squared_error = std::pow(*error++, 2);
    }
  }

  std::vector<Selection> steps() const { return narrowing_steps(candidates_); }

  std::vector<Module> modules_for(const Selection& selection) const {
    std::vector<Rounded> chosen;
    size_t first = 0;
    for (size_t set = 0; set < candidates_.size(); ++set) {
      const int64_t position = selection.positions[set];
      if (position != 0) chosen.push_back(entries_[first + position - 1]);
      first += candidates_[set].size() - 1;
    }
    return trials_.rounded(chosen);
  }

 private:
  void add(const LayerSet& set, std::span<const Target> targets) {
    const auto time = [&](const std::optional<FormatPair>& formats) {
      const auto each = mapped(set, [&](const QuantisableLayer& layer) {
        return time_of(layer, formats, trials_.plan(), targets[0]);
      });
      return std::reduce(each.begin(), each.end());
    };
    const bool has_table = std::ranges::any_of(set, &QuantisableLayer::is_table);
    std::vector<Candidate>& own = candidates_.emplace_back(1, Candidate{time(std::nullopt), 0});
    for (const FormatPair& formats : formats_to_try(targets)) {
      const bool suits =
          !has_table || (formats.weights->is_integer() && formats.weights->bits() >= 8);
      if (!suits || time(formats) >= kWorthTrying * own.back().cost) continue;
      own.push_back({time(formats), 0});
      entries_.push_back({set, formats});
    }
  }

  Trials& trials_;
  /// For each set of layers. The first is float32.
  std::vector<std::vector<Candidate>> candidates_;
  std::vector<Rounded> entries_;  ///< One for each of the other candidates, in order.
};

}  // namespace

void compile_within(double max_error, std::vector<Module> modules, CompileOptions options,
                    const Samples& samples, OutputFile& file) {
  // A measured error this close to the budget ends the search, and so does this number of builds
  // once one has passed.
  constexpr double kCloseEnough = 0.75;
  constexpr int kEnoughBuilds = 3;
  if (!std::isfinite(max_error) || max_error <= 0) {
    throw InputError(cat("expected a positive max_error, got ", max_error));
  }
  if (options.quantize) {
    throw InputError("max_error chooses each layer's format itself, so it cannot go with quantize");
  }
  Trials trials(std::move(modules), options, samples, {options.keep});
  const std::vector<OutputTensor> expected = trials.outputs_of(trials.rounded({}), {});
  const Budget budget(trials, options.targets);
  const std::vector<Selection> steps = budget.steps();
  // The estimates only guide the search. Each guess is built and measured, and the next one is
  // corrected by how far off its estimate was.
  int64_t passing = -1, failing = std::ssize(steps);
  double allowed = max_error, measured = 0;
  for (int builds = 0; passing + 1 < failing; ++builds) {
    if (passing >= 0 && (builds >= kEnoughBuilds || measured > kCloseEnough * max_error)) break;
    const auto exceeds = [&](const Selection& each) {
      return each.squared_error > allowed * allowed;
    };
    const int64_t guess = std::ranges::find_if(steps, exceeds) - steps.begin() - 1;
    if (passing >= 0 && guess <= passing) break;
    const int64_t step =
        std::clamp(guess, passing + 1, builds < kEnoughBuilds ? failing - 1 : failing / 2);
    const double error = worst_error(
        expected, trials.outputs_of(budget.modules_for(steps[step]), options.precision));
    (error <= max_error ? passing : failing) = step;
    if (error <= max_error) measured = error;
    if (failing == 0) {
      throw InputError(cat("the error is ", error, " with nothing quantised, which is above ",
                           "max_error; use a higher precision, or a larger max_error"));
    }
    allowed = 0.95 * max_error * std::sqrt(steps[step].squared_error) / std::max(error, 1e-30);
  }
  options.error = {max_error, measured};
  compile_linked(budget.modules_for(steps[passing]), options, file);
}

}  // namespace flambeau
