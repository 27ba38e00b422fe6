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
  const std::vector all{of(Int16), of(Int8), of(W8A8), of(Int4).storing("normal4"), of(W4A8)};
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
  /// `has_floats` says whether any output is of floats, and so shows every change.
  Budget(Trials& trials, std::span<const Target> targets, bool has_floats) : trials_(trials) {
    for (const LayerSet& set : layer_sets(trials.layers(), kMostBudgetedSets)) add(set, targets);
    LayerSet narrowest;
    for (const Rounded& entry : entries_) {
      if (entry.formats.rotation == Rotation::Fine) narrowest = joined(narrowest, entry.layers);
    }
    if (!narrowest.empty()) trials.calibrate(narrowest, std::nullopt);
    const std::vector<double> errors = trials.errors_alone(entries_, std::nullopt);
    size_t next = 0;
    for (std::vector<Candidate>& set : candidates_) {
      for (Candidate& each : std::span(set).subspan(1)) {
        const bool may_not_run =
            std::ranges::any_of(entries_[next].layers, &QuantisableLayer::is_nested);
        // The samples say nothing about a layer that they never reach, so it stays as it is.
        const bool is_unknown = errors[next] == 0 && (has_floats || may_not_run);
        each.squared_error = is_unknown ? INFINITY : errors[next] * errors[next];
        ++next;
      }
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

struct Measured {
  int64_t step;
  double error;
};

/// A late step whose error is within `aim`, or else the first step. The estimates only guide the
/// search: each guess is measured, and the next is corrected by how far off its estimate was.
Measured last_step_within(double aim, const std::vector<Selection>& steps,
                          const std::function<double(const Selection&)>& measure) {
  // The search ends at an error this close to the aim, or after so many builds if one has passed.
  constexpr double kCloseEnough = 0.75;
  constexpr int kEnoughBuilds = 3;
  Measured passing{-1, 0};
  int64_t failing = std::ssize(steps);
  double estimate = aim;
  for (int builds = 0; passing.step + 1 < failing; ++builds) {
    const auto exceeds = [&](const Selection& each) {
      return each.squared_error > estimate * estimate;
    };
    const int64_t guess = std::ranges::find_if(steps, exceeds) - steps.begin() - 1;
    if (passing.step >= 0 &&
        (builds >= kEnoughBuilds || guess <= passing.step || passing.error > kCloseEnough * aim)) {
      break;
    }
    const int64_t step =
        std::clamp(guess, passing.step + 1, builds < kEnoughBuilds ? failing - 1 : failing / 2);
    const double error = measure(steps[step]);
    if (error <= aim || step == 0) {
      passing = {step, error};
    } else {
      failing = step;
    }
    estimate = (1 + kCloseEnough) / 2 * aim * std::sqrt(steps[step].squared_error) /
               std::max(error, 1e-30);
  }
  return passing;
}

}  // namespace

void compile_within(double max_error, std::vector<Module> modules, CompileOptions options,
                    const Samples& samples, OutputFile& file) {
  // The formats are fitted to the samples, and other inputs have given up to 3 times their error.
  constexpr double kShareForSamples = 0.5;
  if (!std::isfinite(max_error) || max_error <= 0) {
    throw InputError(cat("expected a positive max_error, got ", max_error));
  }
  if (options.quantize) {
    throw InputError("max_error chooses each layer's format itself, so it cannot go with quantize");
  }
  const Target& target = options.targets.at(0);
  if (!options.precision.is_highest() && !host_supports(target.name)) {
    throw InputError(cat("max_error is measured on this processor, which does not round as ",
                         target.name, " does; use the highest precision"));
  }
  Trials trials(std::move(modules), options, samples, {options.keep});
  const std::vector<OutputTensor> expected = trials.outputs_of(trials.rounded({}), {});
  const Budget budget(trials, options.targets,
                      std::ranges::any_of(expected, is_float, &OutputTensor::dtype));
  const std::vector<Selection> steps = budget.steps();
  const auto [step, error] =
      last_step_within(kShareForSamples * max_error, steps, [&](const Selection& each) {
        return worst_error(expected,
                           trials.outputs_of(budget.modules_for(each), options.precision));
      });
  if (error > max_error) {
    throw InputError(cat("the error is ", error, " with nothing quantised, which is above ",
                         "max_error; use a higher precision, or a larger max_error"));
  }
  options.error = {max_error, error};
  compile_linked(budget.modules_for(steps[step]), options, file);
}

}  // namespace flambeau
