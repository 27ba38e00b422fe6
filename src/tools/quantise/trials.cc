// A trial talks to its build through extra tensors of state: it reads the totals of the activations
// from them, and it writes to them which layers are to be rounded in the next call.
#include "tools/quantise/trials.h"

#include <cmath>
#include <cstring>

#include "codegen/vm/host_program.h"
#include "passes/quantise/channel_scales.h"
#include "passes/quantise/weights.h"
#include "tools/bisect/compare.h"

namespace flambeau {
namespace {

/// Adds a tensor of state that starts as zeros. Returns the constant that identifies it.
Value add_state(Module& module, const Value& state, bool is_written) {
  Value initial(state.type());
  module.constants.push_back(
      {initial, "trial", Bytes::own(std::string(constant(state.type().bytes()), 0))});
  module.parameters.push_back({.name = cat("<trial ", module.parameters.size(), ">"),
                               .initial = initial,
                               .written = is_written});
  module.main.params.push_back(state);
  return initial;
}

/// Rounds the layers whose results are in `roundings`, and the others as the plan says.
Module round_layers(Module module, QuantisePlan plan, const ByValue<Rounding>& roundings) {
  plan.chosen = roundings;
  return quantise_weights(std::move(module), plan);
}

/// Where methods share a weight, each of its layers gets the first method's value for it. They are
/// then rounded alike, and the file stores the weight once.
LayerSet layers_of_all(std::span<const Module> modules, const QuantisePlan& plan) {
  using Addresses = std::vector<const char*>;
  std::map<std::pair<Addresses, int64_t>, Value> first;
  LayerSet all;
  for (const Module& module : modules) {
    const Weights weights(module);
    std::map<Addresses, Values> made_from;  // Several weights may be slices of one constant.
    for (QuantisableLayer& layer : quantisable_layers(module, plan)) {
      const Addresses sources = mapped(weights.sources(layer.weight),
                                       [](const Constant* each) { return each->data.view.data(); });
      Values& made = made_from[sources];
      if (!contains(made, layer.weight)) made.push_back(layer.weight);
      const Value& same =
          first.try_emplace({sources, position_of(made, layer.weight)}, layer.weight).first->second;
      if (same.type() == layer.weight.type()) layer.weight = same;
      all.push_back(std::move(layer));
    }
  }
  return all;
}

/// The options for a build that must run here.
CompileOptions for_this_machine(const CompileOptions& given, std::optional<Quantisation> quantize) {
  const auto own = std::ranges::find_if(given.targets, host_supports, &Target::name);
  CompileOptions options = given;
  options.targets = {own == given.targets.end() ? host_target() : *own};
  options.quantize = quantize;
  options.assets = {};
  return options;
}

}  // namespace

class Trials::Build {
 public:
  Build(std::vector<Module> modules, const CompileOptions& options, const Samples& samples) {
    for (Module& module : modules) module = optimise(std::move(module), options);
    states_ = SharedValues(modules).states;
    // The file is never committed, so nothing is left of it.
    const auto file = samples.scratch
                          ? std::make_unique<OutputFile>(*samples.scratch / "trial.flam")
                          : std::make_unique<OutputFile>();
    write_artifact(modules, options, *file);
    session_ =
        std::make_unique<Session>(std::make_shared<const Model>(file->map(), samples.threads));
  }

  Session& session() const { return *session_; }
  int64_t position_of_state(const Value& initial) const { return position_of(states_, initial); }

 private:
  Values states_;
  std::unique_ptr<Session> session_;
};

Trials::Trials(std::vector<Module> modules, const CompileOptions& options, Samples samples,
               const ModulePatterns& apart)
    : modules_(std::move(modules)),
      options_(options),
      samples_(std::move(samples)),
      plan_(quantise_plan(options)) {
  link_methods(modules_, options);
  for (Module& module : modules_) module = simplify(std::move(module), options, apart);
  layers_ = layers_of_all(modules_, plan_);
}

void Trials::calibrate(const LayerSet& layers, std::optional<Quantisation> stand_in) {
  ByValue<Value> wanted, states;  // The weight of each layer's result, and each weight's state.
  for (const QuantisableLayer& layer : layers) wanted.emplace(layer.node.output(), layer.weight);
  std::vector<Module> counting = modules_;
  for (Module& module : counting) {
    Builder b;
    Tensors results = tensors_of(module.main.results);
    // A weight that several layers share is measured at the first of them. A layer in a loop or a
    // branch cannot update state, and is not measured.
    for (const Node& node : module.main.nodes) {
      b.append(node);
      const auto weight = node.outputs.empty() ? wanted.end() : wanted.find(node.output());
      if (weight == wanted.end() || states.contains(weight->second) ||
          Layer::of(node).groups() != 1) {
        continue;
      }
      const Value more = b.emit(activation_totals(Layer::of(node))), totals(more.type());
      results.push_back(b.emit(Tensor(more.shape(), totals.element() + more.element())));
      states.emplace(weight->second, add_state(module, totals, /*is_written=*/true));
    }
    const Values params = module.main.params;
    module.main = b.finish(results);
    module.main.params = params;
  }
  const Build build(std::move(counting), for_this_machine(options_, stand_in), samples_);
  samples_.all(build.session());
  std::vector<std::string> state = build.session().state();
  for (const QuantisableLayer& layer : layers) {
    const auto found = states.find(layer.weight);
    if (found == states.end() || !totals_.insert(*found).second) continue;
    const Constant totals{found->second, "calibration",
                          Bytes::own(std::move(state.at(build.position_of_state(found->second))))};
    for (Module& module : modules_) module.constants.push_back(totals);
  }
}

Rounding Trials::rounding_of(const QuantisableLayer& layer, const FormatPair& formats) const {
  const auto found = totals_.find(layer.weight);
  return {formats, found == totals_.end() ? std::nullopt : std::optional(found->second)};
}

// One build measures every entry. It holds each layer several times, in branches on a number that
// says which entry is being tried. Zero stands for none.
std::vector<double> Trials::errors_alone(const std::vector<Rounded>& entries,
                                         std::optional<Quantisation> stand_in) const {
  if (entries.empty()) return {};
  ByValue<std::vector<std::pair<int64_t, Rounding>>> forms;
  for (const int64_t i : sequence(0, std::ssize(entries))) {
    for (const QuantisableLayer& layer : entries[i].layers) {
      forms[layer.node.output()].emplace_back(i + 1, rounding_of(layer, entries[i].formats));
    }
  }
  QuantisePlan plan = plan_;
  plan.formats.reset();
  Values selectors;
  std::vector<Module> modules = mapped(modules_, [&](Module module) {
    const Value selector(TensorType{DType::I64, {}});
    selectors.push_back(add_state(module, selector, /*is_written=*/false));
    Builder head;
    const Expr tried = head.item(selector);
    module.main.nodes = joined(head.finish({}).nodes, module.main.nodes);
    ByValue<Rounding> roundings;
    module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
      if (node.outputs.empty() || !forms.contains(node.output())) return std::nullopt;
      const auto copy = [&] {
        const Values result{Value(node.output().type())};
        return Function{{}, {{node.op, node.inputs, result, {}, node.origin}}, result};
      };
      Function choice = copy();
      for (const auto& [number, rounding] : forms.at(node.output())) {
        const Function form = copy();
        roundings.emplace(form.results[0], rounding);
        Builder branch(&b);
        choice = branch.finish(
            tensors_of(branch.emit_all(Branch{eq(tried, number)}, {}, {form, choice})));
      }
      for (const Node& each : choice.nodes) b.append(each);
      return choice.results;
    });
    return round_layers(std::move(module), plan, roundings);
  });
  const Build build(std::move(modules), for_this_machine(options_, stand_in), samples_);
  std::vector<std::string> state = build.session().state();
  const auto outputs = [&](int64_t number) {
    for (const Value& selector : selectors) {
      std::memcpy(state.at(build.position_of_state(selector)).data(), &number, sizeof number);
    }
    build.session().set_state(state);
    return samples_.few(build.session());
  };
  const std::vector<OutputTensor> expected = outputs(0);
  return mapped(sequence(0, std::ssize(entries)), [&](int64_t i) {
    options_.progress("trying each layer", i, entries.size());
    return worst_error(expected, outputs(i + 1));
  });
}

std::vector<Module> Trials::rounded(const std::vector<Rounded>& entries) const {
  ByValue<Rounding> roundings;
  for (const auto& [layers, formats] : entries) {
    for (const QuantisableLayer& layer : layers) {
      roundings.emplace(layer.node.output(), rounding_of(layer, formats));
    }
  }
  return mapped(modules_,
                [&](const Module& module) { return round_layers(module, plan_, roundings); });
}

std::vector<OutputTensor> Trials::outputs_of(std::vector<Module> modules,
                                             const Precision& precision) const {
  CompileOptions options = for_this_machine(options_, options_.quantize);
  options.precision = precision;
  return samples_.all(Build(std::move(modules), options, samples_).session());
}

double worst_error(const std::vector<OutputTensor>& expected,
                   const std::vector<OutputTensor>& actual) {
  double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double error = relative_error(expected[i].view(), actual.at(i).view());
    worst = std::max(worst, std::isnan(error) ? INFINITY : error);
  }
  return worst;
}

}  // namespace flambeau
