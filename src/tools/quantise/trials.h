// Measures what quantising does to a model's layers, by compiling it and running it on samples.
#pragma once

#include "driver/pipeline.h"
#include "passes/passes.h"
#include "tools/quantise/samples.h"
#include "tools/quantise/search.h"

namespace flambeau {

/// Some layers, and the formats to round them to.
struct Rounded {
  LayerSet layers;
  FormatPair formats;
};

class Trials {
 public:
  /// `apart` is as for `merge_projections`.
  Trials(std::vector<Module> modules, const CompileOptions& options, Samples samples,
         const ModulePatterns& apart);

  const QuantisePlan& plan() const { return plan_; }
  const LayerSet& layers() const { return layers_; }

  /// Measures the size of each input channel of these layers. From then on, their rounding is
  /// weighted by it. `stand_in` is the quantisation of the model that is measured.
  void calibrate(const LayerSet& layers, std::optional<Quantisation> stand_in);
  /// For each entry, the error of the worst output if only its layers are rounded as it says. All
  /// other layers are quantised as `stand_in`.
  std::vector<double> errors_alone(const std::vector<Rounded>& entries,
                                   std::optional<Quantisation> stand_in) const;

  /// The methods with these layers rounded. The other layers are rounded as the options say.
  std::vector<Module> rounded(const std::vector<Rounded>& entries) const;
  /// The outputs of all the samples, from methods that `rounded` has given.
  std::vector<OutputTensor> outputs_of(std::vector<Module> modules,
                                       const Precision& precision) const;

 private:
  class Build;
  Rounding rounding_of(const QuantisableLayer& layer, const FormatPair& formats) const;

  std::vector<Module> modules_;
  CompileOptions options_;
  Samples samples_;
  QuantisePlan plan_;
  LayerSet layers_;
  ByValue<Value> totals_;  ///< Of each calibrated weight's activations.
};

/// The largest `relative_error` of any output.
double worst_error(const std::vector<OutputTensor>& expected,
                   const std::vector<OutputTensor>& actual);

}  // namespace flambeau
