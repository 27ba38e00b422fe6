// The `flambeau` command. It ends with 0 when done, 1 when it refuses, and 2 for bad usage.
#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/compile.h"
#include "cli/inspect.h"
#include "cli/measure.h"
#include "cli/options.h"
#include "cli/python.h"
#include "cli/terminal.h"
#include "cli/tune.h"
#include "driver/pipeline.h"
#include "flambeau/flambeau.h"
#include "frontend/onnx/import.h"
#include "frontend/pt2/import.h"
#include "tools/quantise/sensitivity.h"

namespace flambeau {
namespace {

void add_threads(CLI::App& command, CallOptions& call) {
  command
      .add_option("--threads", call.threads, "By default, as many as there are processors to use")
      ->check(CLI::PositiveNumber);
}

std::shared_ptr<CallOptions> add_call_options(CLI::App& command, const std::string& model) {
  const auto options = std::make_shared<CallOptions>();
  command.add_option("model", options->model, model)->required();
  command.add_option("--input", options->named_inputs, "One input, as NAME=FILE.npy")
      ->check(is_assignment)
      ->allow_extra_args(false);
  command.add_option("--inputs", options->file_of_inputs, "A safetensors or .npz file of inputs");
  add_threads(command, *options);
  return options;
}

std::shared_ptr<CallOptions> add_method_options(CLI::App& command) {
  auto options = add_call_options(command, "A .flam file");
  command.add_option("--method", options->method, "By default, the first");
  return options;
}

void add_run(CLI::App& app) {
  CLI::App& command = add_command(app, "run", "Run a compiled model once",
                                  "model.flam --input x=x.npy -o out.safetensors");
  const auto options = add_method_options(command);
  const auto output = std::make_shared<std::string>();
  command.add_option("--seed", options->seed, "Fixes the random numbers that the model draws")
      ->check(CLI::NonNegativeNumber);
  command.add_option("-o,--output", *output, "The safetensors file to write")->required();
  command.callback([options, output] {
    require_distinct(options->model, *output);
    CommandLineCall call(Model::load(options->model, {options->threads}), *options);
    call.save(call.run(), *output);
  });
}

void allow_invented_inputs(CLI::App& command, CallOptions& call) {
  call.invents_inputs = true;
  command
      .add_option(
          "--shape", call.shapes,
          "Of an input that is not given, as NAME=2,128. Others that share a size follow it")
      ->check(is_assignment)
      ->allow_extra_args(false);
}

void add_tune(CLI::App& app) {
  CLI::App& command =
      add_command(app, "tune", "Search for faster kernels, and keep records that compile can use",
                  "model.pt2 -o model.tuning --seconds 300");
  const auto options = std::make_shared<TuneOptions>();
  const auto call = add_call_options(command, "An ONNX model, or a file from torch.export.save");
  allow_invented_inputs(command, *call);
  const auto compiler_options = add_compiler_options(command);
  command
      .add_option("-o,--output", options->records,
                  "The file of records; if it exists, tuning goes on from it")
      ->required();
  command.add_option("--seconds", options->seconds, "No round starts after this long")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  command.callback([=] { tune(*call, compiler_options(), *options); });
}

void add_inspect(CLI::App& app) {
  CLI::App& command = add_command(app, "inspect", "Show what a model takes, needs and would refuse",
                                  "model.flam --shape x=8,128 --graph model.dot");
  const auto call = std::make_shared<CallOptions>();
  const auto options = std::make_shared<InspectOptions>();
  command
      .add_option("model", call->model,
                  "A .flam file, or a .pt2 archive or an ONNX model to try compiling")
      ->required();
  allow_invented_inputs(command, *call);
  add_threads(command, *call);
  const auto compiler_options = add_compiler_options(command);
  command.add_flag("--json", options->json, "Print JSON");
  command.add_flag("--verify", options->verify, "Hold the weights against their checksums");
  command.add_option("--graph", options->graph,
                     "A file to write, from which Graphviz draws the fused graph");
  command.callback([=] {
    require_distinct(call->model, options->graph);
    inspect(*call, compiler_options(), *options);
  });
}

void add_verify(CLI::App& app) {
  CLI::App& command = add_command(app, "verify",
                                  "Find the first value that differs from the reference "
                                  "schedule's, or show what --quantize costs",
                                  "model.pt2 --input x=x.npy");
  const auto call = add_call_options(command, "An ONNX model, or a file from torch.export.save");
  allow_invented_inputs(command, *call);
  const auto compiler_options = add_compiler_options(command);
  const auto tolerance = std::make_shared<std::optional<double>>();
  command
      .add_option(
          "--tolerance", *tolerance,
          "A share of each tensor's largest magnitude: by default 0.001, or 0.05 to 0.25 for "
          "narrow numbers")
      ->check(CLI::NonNegativeNumber);
  command.callback([=] {
    Verification how{compiler_options(), workload_of(*call), *tolerance, call->threads};
    const Module module = read_module(call->model, parse_shapes(call->shapes));
    const auto with_bar = [&](const auto& work) {
      ProgressBar bar;
      how.options.progress = bar.reporter();
      return work();
    };
    if (how.options.quantize) {
      std::cout << printable(describe(with_bar([&] { return measure_quantisation(module, how); })))
                << '\n'
                << std::flush;
    }
    if (const auto found = with_bar([&] { return first_difference(module, how); })) {
      throw Error(describe(*found));
    }
    std::cout << "Every value agrees with the reference schedule's.\n";
  });
}

std::shared_ptr<MeasureOptions> add_measurement(CLI::App& command,
                                                void (*measure)(const CallOptions&,
                                                                const MeasureOptions&)) {
  const auto call = add_method_options(command);
  const auto options = std::make_shared<MeasureOptions>();
  allow_invented_inputs(command, *call);
  command.add_option("--seconds", options->seconds, "How long to measure")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  command.callback([=] { measure(*call, *options); });
  return options;
}

int run(int argc, char** argv) {
  const std::span<char* const> arguments(argv + 1, std::max(argc - 1, 0));
  const std::map<std::string, std::string> in_python{
      {"chat", "Chat with a language model: a name on the Hugging Face hub, a folder or a file"},
      {"serve", "Serve such models over HTTP, for chat, embeddings, reranking and speech"}};
  if (!arguments.empty() && in_python.contains(arguments[0])) hand_over_to_python(arguments);

  CLI::App app("Flambeau compiles PyTorch and ONNX models to native code, and runs them.",
               "flambeau");
  app.set_version_flag("--version", flambeau_version());
  app.footer("Example:\n  flambeau compile model.pt2 -o model.flam");
  app.require_subcommand(1);
  add_compile(app, arguments);
  for (const auto& [name, purpose] : in_python) app.add_subcommand(name, purpose);
  add_run(app);
  add_measurement(add_command(app, "bench", "Measure latency, throughput, memory and load time",
                              "model.flam --shape x=8,128 --threads 2"),
                  bench);
  CLI::App& profiler =
      add_command(app, "profile", "Show the time of each kernel, against this machine's limits",
                  "model.flam --trace trace.json");
  const auto profiling = add_measurement(profiler, profile);
  profiler.add_option("--trace", profiling->trace, "A JSON file to write, which Perfetto opens");
  profiler.add_option("--cores", profiling->cores, "Model the speed-up on this many ideal cores")
      ->check(CLI::Range(1, kMostThreads))
      ->excludes("--trace")
      ->excludes("--threads");
  add_inspect(app);
  add_verify(app);
  add_tune(app);
  add_command(app, "ops", "List the operators that have converters", "| grep conv").callback([] {
    std::cout << join(joined(supported_operators(), onnx::supported_operators()), "\n") << '\n';
  });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  require(std::cout.flush().good(), "cannot write the output");
  return 0;
}

}  // namespace
}  // namespace flambeau

int main(int argc, char** argv) {
  try {
    flambeau::clean_up_on_signals();
    return flambeau::run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::cerr << "flambeau: out of memory\n";
    return 1;
  } catch (const std::exception& error) {
    std::cerr << "flambeau: " << flambeau::printable(error.what()) << '\n';
    return 1;
  }
}
