#include "cli/inspect.h"

#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/resources.h"
#include "cli/terminal.h"
#include "frontend/obstacles.h"
#include "generate/decoder.h"
#include "runtime/vm/bytecode.h"
#include "tools/inspect/dry_run.h"
#include "tools/inspect/graphviz.h"

namespace flambeau {
namespace {

using Json = nlohmann::ordered_json;

struct Subject {
  Bytes artifact;  ///< If there are obstacles, this has only the program's inputs, or is empty.
  std::vector<std::string> obstacles = {};
};

Bytes compiled(Module module, CompileOptions options) {
  ProgressBar bar;
  options.progress = bar.reporter();
  OutputFile file;
  compile(std::move(module), options, file);
  return file.map();
}

Subject open_subject(const CallOptions& call, const CompileOptions& options) {
  const Bytes file = map_file(call.model);
  if (looks_like_artifact(file.view)) return {file};
  Subject refused;
  try {
    return {compiled(read_module(call.model, parse_shapes(call.shapes)), options)};
  } catch (const Obstructed& error) {
    refused.obstacles = error.obstacles;
  }
  try {
    refused.artifact = compiled(read_signature(call.model, parse_shapes(call.shapes)), options);
  } catch (const UnsupportedError&) {
    return refused;  // An input is itself an obstacle.
  }
  return refused;
}

Json port_json(const std::unique_ptr<stored::PortT>& port) {
  if (!port->object.empty()) return {{"name", port->name}, {"object", port->object}};
  return {{"name", port->name},
          {"dtype", long_name(static_cast<DType>(port->dtype))},
          {"shape", port->shape},
          {"written", port->written}};
}

Json symbol_json(const std::unique_ptr<stored::SymbolT>& size) {
  return {{"name", size->name},
          {"least", size->least},
          {"most", size->most == INT64_MAX ? Json() : Json(size->most)}};
}

Json call_json(const stored::FunctionT& function, const Shapes& wanted, bool is_gpu, int threads,
               int64_t resident_bytes) {
  Json shapes = Json::object();
  const std::vector<Ints> sizes = shapes_of_inputs(function, wanted);
  for (size_t i = 0; i < sizes.size(); ++i) shapes[function.inputs[i]->name] = sizes[i];
  const DryRunReport found = dry_run(function, sizes, is_gpu, threads);
  Json call{{"shapes", shapes}, {"checks", found.checks}};
  if (found.refusal.empty()) {
    call.update({{"peak_bytes", resident_bytes + found.working_bytes},
                 {"working_bytes", found.working_bytes},
                 {"exact", found.is_exact}});
  } else {
    call["refused"] = found.refusal;
  }
  return call;
}

void require_inputs_exist(const stored::VariantT& variant, Shapes shapes) {
  for (const auto& function : variant.functions) {
    for (const auto& port : function->inputs) shapes.erase(port->name);
  }
  if (!shapes.empty()) throw InputError(cat("there is no input '", shapes.begin()->first, "'"));
}

/// The variant that this processor would run, or else the first.
const stored::VariantT& likely_variant(const stored::ArtifactT& header) {
  const auto found =
      std::ranges::find_if(header.variants, [](const auto& v) { return host_supports(v->target); });
  return found == header.variants.end() ? *item(header.variants, 0) : **found;
}

Json generation_json(const stored::GenerationT& model) {
  const CacheGroups groups = cache_groups_of(model);
  int64_t layers = 0, page_bytes = 0, state_bytes = 0;
  for (const CacheGroup& group : groups) {
    layers += std::ssize(group.layers);
    (group.holds_states() ? state_bytes : page_bytes) += group.page_bytes();
  }
  const auto describe_group = [](const CacheGroup& group) {
    if (group.holds_states()) {
      return cat(group.layers.size(), " recurrent states of ", group.state_elements);
    }
    return cat(group.layers.size(), " layers of ", group.kv_heads, " x ", group.head_dim,
               group.window == 0 ? "" : cat(" in a window of ", group.window));
  };
  const Ints windows = mapped(groups, [](const CacheGroup& group) { return group.window; });
  const char* kind = model.speech                 ? "speech"
                     : model.start_tokens.empty() ? "decoder"
                                                  : "encoder-decoder";
  return {{"kind", kind},
          {"vocabulary", model.vocabulary},
          {"context", model.context},
          {"stop_tokens", model.stop_tokens},
          {"layers", layers},
          {"window", contains(windows, 0) ? 0 : std::ranges::max(windows)},
          {"cache_groups", mapped(groups, describe_group)},
          {"cache_dtype", long_name(groups[0].dtype)},
          {"cache_bytes_per_token", page_bytes / kPageTokens},
          {"state_bytes_per_sequence", state_bytes}};
}

Json report_on(const stored::ArtifactT& header, bool is_whole, const CallOptions& options) {
  const stored::VariantT& variant = likely_variant(header);
  const Shapes shapes = parse_shapes(options.shapes);
  require_inputs_exist(variant, shapes);
  std::map<uint64_t, int64_t> distinct;
  for (const stored::Extent& weight : header.weights) distinct[weight.offset()] = weight.size();
  int64_t weights = 0, state = 0;
  for (const auto& [offset, bytes] : distinct) weights += bytes;
  for (const int weight : header.states) state += item(header.weights, weight).size();

  Json report{{"targets", mapped(header.variants, [](const auto& each) { return each->target; })},
              {"precision", header.precision}};
  if (header.error) {
    report["error"] = {{"measured", header.error->measured()},
                       {"max_error", header.error->allowed()}};
  }
  if (is_whole) {
    report["weights"] = {{"count", distinct.size()}, {"bytes", weights}, {"state_bytes", state}};
    if (header.source_bytes > 0) report["weights"]["source_bytes"] = header.source_bytes;
    report["kernels"] = variant.kernels.size();
    for (const auto& asset : header.assets) report["assets"][asset->name] = asset->data->size();
    if (header.generation) report["generation"] = generation_json(*header.generation);
    for (const auto& note : header.weight_notes) {
      report["formats"].push_back(
          {{"weight", note->name}, {"format", note->format}, {"reason", note->reason}});
    }
  }
  for (const auto& function : variant.functions) {
    Json method{{"name", function->name},
                {"inputs", mapped(function->inputs, port_json)},
                {"outputs", mapped(function->outputs, port_json)},
                {"sizes", mapped(function->symbols, symbol_json)}};
    if (is_whole) {
      method["call"] =
          call_json(*function, shapes, backend_of(variant.target) != Backend::Cpu,
                    options.threads == 0 ? usable_processors() : options.threads, weights + state);
    }
    report["methods"].push_back(method);
  }
  return report;
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string megabytes(const Json& bytes) {
  return cat(std::fixed, std::setprecision(2), bytes.get<double>() / 1e6, " MB");
}

void print_row(std::string_view heading, const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line); heading = "") {
    std::cout << std::left << std::setw(11) << heading << printable(line) << '\n';
  }
}

std::string port_text(const Json& port) {
  if (port.contains("object")) return cat(text_of(port["name"]), ": ", text_of(port["object"]));
  return cat(text_of(port["name"]), ": ", text_of(port["dtype"]), " ", text_of(port["shape"]),
             port["written"] == true ? ", written" : "");
}

std::string format_text(const Json& note) {
  const std::string reason = note["reason"];
  return cat(text_of(note["weight"]), ": ", text_of(note["format"]),
             reason.empty() ? "" : ", since ", reason);
}

/// Empty unless the stored weights are much larger than the program's own.
std::string growth_text(const Json& weights) {
  constexpr double kNoticeable = 1.1;
  if (!weights.contains("source_bytes")) return "";
  const double ratio = weights["bytes"].get<double>() / weights["source_bytes"].get<double>();
  if (ratio < kNoticeable) return "";
  return cat(std::fixed, std::setprecision(2), ratio, "x the program's own ",
             megabytes(weights["source_bytes"]));
}

void print_call(const Json& call) {
  print_row("  checks", join(call["checks"], "\n", text_of));
  print_row("  one call", join(call["shapes"].items(), ", ", [](const auto& input) {
              return cat(input.key(), " [", join(input.value()), "]");
            }));
  if (call.contains("refused")) return print_row("  refused", call["refused"]);
  print_row("  memory",
            cat(call["exact"] == true ? "" : "at least ", megabytes(call["peak_bytes"]),
                " at the peak, of which ", megabytes(call["working_bytes"]), " for the call"));
}

void print(const Json& report) {
  if (report.contains("targets")) {
    print_row("targets", join(report["targets"], ", ", text_of));
    print_row("precision", report["precision"]);
  }
  if (report.contains("error")) {
    print_row("error", cat(std::setprecision(3), report["error"]["measured"].get<double>(),
                           " measured on the samples, within a max_error of ",
                           report["error"]["max_error"].get<double>()));
  }
  if (report.contains("weights")) {
    const Json& weights = report["weights"];
    print_row("weights", cat(megabytes(weights["bytes"]), " in ", weights["count"], " tensors; ",
                             megabytes(weights["state_bytes"]), " of state in each session"));
    print_row("  growth", growth_text(weights));
    print_row("  formats", join(report.value("formats", Json::array()), "\n", format_text));
    print_row("kernels", text_of(report["kernels"]));
  }
  if (report.contains("assets")) {
    print_row("assets", join(report["assets"].items(), "\n", [](const auto& asset) {
                return cat(asset.key(), ": ", megabytes(asset.value()));
              }));
  }
  if (report.contains("generation")) {
    print_row("generates", join(report["generation"].items(), "\n", [](const auto& entry) {
                return cat(entry.key(), ": ", text_of(entry.value()));
              }));
  }
  for (const Json& method : report.value("methods", Json::array())) {
    print_row("method", method["name"]);
    print_row("  inputs", join(method["inputs"], "\n", port_text));
    print_row("  outputs", join(method["outputs"], "\n", port_text));
    print_row("  sizes", join(method["sizes"], "\n", [](const Json& size) {
                return cat(size["least"], " <= ", text_of(size["name"]),
                           size["most"].is_null() ? "" : cat(" <= ", size["most"]));
              }));
    if (method.contains("call")) print_call(method["call"]);
  }
  for (const Json& obstacle : report["obstacles"]) print_row("refused", obstacle);
}

}  // namespace

void inspect(const CallOptions& call, const CompileOptions& compiler,
             const InspectOptions& options) {
  const Subject subject = open_subject(call, compiler);
  if (!options.graph.empty() && !subject.obstacles.empty()) throw Obstructed(subject.obstacles);
  Json report = Json::object();
  if (!subject.artifact.view.empty()) {
    const stored::Artifact& stored = read_header(subject.artifact);
    if (options.verify) verify_weights(subject.artifact, stored);
    const std::unique_ptr<stored::ArtifactT> header(stored.UnPack());
    report = report_on(*header, subject.obstacles.empty(), call);
    if (!options.graph.empty()) write_file(options.graph, draw(likely_variant(*header)));
  }
  report["obstacles"] = subject.obstacles;
  if (!options.json) return print(report);
  std::cout << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace flambeau
