#include "tools/quantise/sensitivity.h"

#include <iomanip>

#include "tools/bisect/compare.h"
#include "tools/quantise/trials.h"

namespace flambeau {
namespace {

QuantisationReport::Errors errors_of_layers(const Trials& trials, const FormatPair& formats) {
  std::vector<std::string> names;
  std::vector<Rounded> entries;
  for (const QuantisableLayer& layer : trials.layers()) {
    const Origin origin = layer.node.origin ? *layer.node.origin : Origin();
    const std::string name =
        origin.module.empty() ? cat(origin.op, " at ", origin.location) : origin.module;
    if (!contains(names, name)) {
      names.push_back(name);
      entries.push_back({{}, formats});
    }
    entries[position_of(names, name)].layers.push_back(layer);
  }
  const std::vector<double> errors = trials.errors_alone(entries, std::nullopt);
  QuantisationReport::Errors layers;
  for (size_t i = 0; i < names.size(); ++i) {
    if (errors[i] != 0) layers.emplace_back(names[i], errors[i]);
  }
  std::ranges::sort(layers, std::greater(), [](const auto& layer) { return layer.second; });
  return layers;
}

}  // namespace

QuantisationReport measure_quantisation(const Module& module, const Verification& how) {
  if (!how.options.quantize) throw InputError("expected quantize to be set");
  const FormatPair formats = formats_for(*how.options.quantize, how.options.targets);
  const auto outputs = [&](std::optional<Quantisation> quantize) {
    CompileOptions options = how.options;
    options.quantize = quantize;
    OutputFile file;
    compile(module, options, file);
    Session session(std::make_shared<const Model>(file.map(), how.threads));
    return how.workload(session);
  };
  const std::vector<OutputTensor> rounded = outputs(how.options.quantize),
                                  expected = outputs(std::nullopt);
  // No projections are merged, so that each keeps its own name.
  const Trials trials({module}, how.options, {how.workload, how.workload, how.threads}, {{"*"}});
  return {mapped(sequence(0, std::ssize(module.outputs)),
                 [&](int64_t i) {
                   return std::pair(module.outputs[i],
                                    relative_error(expected[i].view(), rounded[i].view()));
                 }),
          errors_of_layers(trials, formats)};
}

std::string describe(const QuantisationReport& report) {
  constexpr int64_t kMostShown = 20;
  const auto table = [](const QuantisationReport::Errors& rows) {
    return join(rows, "", [](const auto& row) {
      return cat("\n", std::setw(10), std::scientific, std::setprecision(1), row.second, "  ",
                 row.first);
    });
  };
  const int64_t count = std::ssize(report.layers), shown = std::min(count, kMostShown);
  return cat("The error of each output, against float32:", table(report.outputs), "\n",
             count == 0 ? "No layer is changed by quantising."
                        : "The error if one module alone is quantised:",
             table(part(report.layers, 0, shown)),
             shown == count ? "" : cat("\n            and ", count - shown, " more"));
}

}  // namespace flambeau
