// One build measures every layer. It holds each layer twice, quantised and not, and counts its own
// calls. Each call uses the quantised form of a different layer.
#include "tools/bisect/sensitivity.h"

#include <iomanip>

#include "graph/builder.h"
#include "loops/views.h"
#include "passes/passes.h"
#include "passes/quantise/weights.h"
#include "tools/bisect/compare.h"

namespace flambeau {
namespace {

/// No user's module has this name.
constexpr const char* kUnrounded = "<float32>";

/// Adds a call counter to the module, and returns its symbol, which is zero in the first call.
/// Other state is no longer updated.
Expr count_calls(Module& module) {
  const TensorType type{DType::I64, {}};
  const Value calls(type), initial(type);
  Builder b;
  const Expr count = b.item(calls);
  const Function head = b.finish({transform(calls, [](const Expr& e) { return e + 1; })});
  module.constants.push_back({initial, "calls", Bytes::own(std::string(sizeof(int64_t), 0))});
  for (Parameter& parameter : module.parameters) parameter.written = false;
  module.parameters.push_back({.name = "<calls>", .initial = initial, .written = true});
  Function& main = module.main;
  main.params.push_back(calls);
  main.nodes = joined(head.nodes, main.nodes);
  main.results = joined(part(main.results, 0, std::ssize(module.outputs)), head.results);
  return count;
}

/// Returns the layers' names, in the order of the calls that quantise them. The first call
/// quantises no layer.
std::vector<std::string> take_turns(Module& module, const ModulePatterns& keep) {
  const Expr call = count_calls(module);
  const Weights weights(module);
  std::vector<std::string> names;
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const std::optional<Value> weight = rounded_operand(node);
    if (!weight || !weights.has(*weight) || keep.has(node)) return std::nullopt;
    const Origin origin = node.origin ? *node.origin : Origin();
    const std::string name =
        origin.module.empty() ? cat(origin.op, " at ", origin.location) : origin.module;
    if (!contains(names, name)) names.push_back(name);
    const auto side = [&](const Origin& from) {
      const Values result{Value(node.output().type())};
      return Function{
          {}, {{node.op, node.inputs, result, {}, std::make_shared<const Origin>(from)}}, result};
    };
    return b.emit_all(Branch{eq(call, position_of(names, name) + 1)}, {},
                      {side(origin), side({.op = origin.op, .module = kUnrounded})});
  });
  return names;
}

Session session_for(Module module, const CompileOptions& options, int threads) {
  OutputFile file;
  compile(std::move(module), options, file);
  return Session(std::make_shared<const Model>(file.map(), threads));
}

std::vector<double> errors_between(const std::vector<OutputTensor>& expected,
                                   const std::vector<OutputTensor>& actual) {
  return mapped(sequence(0, std::ssize(expected)),
                [&](int64_t i) { return relative_error(expected[i].view(), actual[i].view()); });
}

QuantisationReport::Errors errors_of_layers(Module module, const Verification& how) {
  const std::vector<std::string> names = take_turns(module, {how.options.keep});
  if (names.empty()) return {};
  CompileOptions options = how.options;
  options.keep.emplace_back(kUnrounded);
  Session session = session_for(std::move(module), options, how.threads);
  const std::vector<OutputTensor> expected = how.workload(session);
  QuantisationReport::Errors layers;
  for (size_t i = 0; i < names.size(); ++i) {
    how.options.progress("trying each layer", i, names.size());
    const double worst =
        std::ranges::max(joined(errors_between(expected, how.workload(session)), {0}));
    if (worst != 0) layers.emplace_back(names[i], worst);
  }
  std::ranges::sort(layers, std::greater(), [](const auto& layer) { return layer.second; });
  return layers;
}

}  // namespace

QuantisationReport measure_quantisation(const Module& module, const Verification& how) {
  const auto outputs = [&](std::optional<Quantisation> quantize) {
    CompileOptions options = how.options;
    options.quantize = quantize;
    Session session = session_for(module, options, how.threads);
    return how.workload(session);
  };
  const std::vector<OutputTensor> rounded = outputs(how.options.quantize);
  const std::vector<double> errors = errors_between(outputs(std::nullopt), rounded);
  return {mapped(sequence(0, std::ssize(module.outputs)),
                 [&](int64_t i) { return std::pair(module.outputs[i], errors[i]); }),
          errors_of_layers(cse_and_dce(module), how)};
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
