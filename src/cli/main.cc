// The `flambeau` command. It ends with 0 when done, 1 when it refuses, and 2 for bad usage.
#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/measure.h"
#include "cli/tune.h"
#include "driver/pipeline.h"
#include "importer/import.h"

namespace flambeau {
namespace {

void add_compiler_options(CLI::App& command, std::string& target, CompileOptions& options) {
  command.add_option("--target", target,
                     "host, cuda, opencl, or a list such as x86-64-v3,x86-64-v4");
  command.add_option("--quantize", options.quantize,
                     "int8 or int4: store the weights of matmuls as integers");
  command.add_option("--precision", options.precision,
                     "highest, high, medium, or a list such as matmul=high,conv=highest");
}

void add_compile(CLI::App& app) {
  struct Options {
    std::string input, output, target = "host", stage, tuning;
    CompileOptions compiler;
  };
  static const std::map<std::string, Stage> kStages{
      {"imported", Stage::Imported}, {"graph", Stage::Graph},   {"loops", Stage::Loops},
      {"llvm", Stage::Llvm},         {"source", Stage::Source}, {"asm", Stage::Assembly}};
  const auto options = std::make_shared<Options>();
  CLI::App& command =
      *app.add_subcommand("compile", "Compile a .pt2 archive, or text IR, into a .flam file");
  command.add_option("model", options->input, "From torch.export.save")->required();
  command.add_option("-o,--output", options->output,
                     "The file to write; a listing goes to the terminal without it");
  add_compiler_options(command, options->target, options->compiler);
  command.add_option("--tuning", options->tuning, "Records that `flambeau tune` wrote");
  command.add_option("--emit", options->stage, "Write a listing of this stage instead")
      ->check(CLI::IsMember(kStages));
  command.add_flag("--reference", options->compiler.reference,
                   "Optimise nothing: slow, and useful to isolate a fault");
  command.callback([options] {
    if (options->output.empty() && options->stage.empty()) throw CLI::RequiredError("--output");
    std::error_code ignored;
    require(!std::filesystem::equivalent(options->input, options->output, ignored),
            "the output would replace the model itself");
    options->compiler.targets = parse_targets(options->target);
    if (!options->tuning.empty()) options->compiler.tuning = TuningRecords::read(options->tuning);
    Module module = read_module(options->input);
    if (options->stage.empty()) {
      OutputFile file(options->output);
      compile(std::move(module), options->compiler, file);
      return file.commit();
    }
    const std::string text =
        listing(std::move(module), options->compiler, kStages.at(options->stage));
    if (!options->output.empty()) return write_file(options->output, text);
    std::cout << text;
  });
}

std::string is_assignment(const std::string& text) {
  return text.find('=') == std::string::npos ? "expected NAME=VALUE" : "";
}

std::shared_ptr<CallOptions> add_call_options(CLI::App& command,
                                              const std::string& model = "A .flam file") {
  const auto options = std::make_shared<CallOptions>();
  command.add_option("model", options->model, model)->required();
  command.add_option("--input", options->npy_inputs, "One input, as NAME=FILE.npy")
      ->check(is_assignment)
      ->allow_extra_args(false);
  command.add_option("--inputs", options->safetensors_inputs, "A safetensors file of inputs");
  command
      .add_option("--threads", options->threads,
                  "By default, as many as there are processors to use")
      ->check(CLI::PositiveNumber);
  return options;
}

void add_run(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("run", "Run a compiled model once");
  const auto options = add_call_options(command);
  const auto output = std::make_shared<std::string>();
  command.add_option("-o,--output", *output, "The safetensors file to write")->required();
  command.callback([options, output] {
    CommandLineCall call(Model::load(options->model, options->threads), *options);
    call.save(call.run(), *output);
  });
}

void allow_invented_inputs(CLI::App& command, CallOptions& call) {
  call.invents_inputs = true;
  command
      .add_option("--shape", call.shapes,
                  "Of an input that is not given, as NAME=2,128; by default, the example's")
      ->check(is_assignment)
      ->allow_extra_args(false);
}

void add_tune(CLI::App& app) {
  struct Options {
    std::string target = "host";
    CompileOptions compiler;
    TuneOptions tuner;
  };
  CLI::App& command = *app.add_subcommand(
      "tune", "Search for faster kernels, and keep records that compile can use");
  const auto options = std::make_shared<Options>();
  const auto call = add_call_options(command, "From torch.export.save");
  allow_invented_inputs(command, *call);
  add_compiler_options(command, options->target, options->compiler);
  command
      .add_option("-o,--output", options->tuner.records,
                  "The file of records; if it exists, tuning goes on from it")
      ->required();
  command.add_option("--seconds", options->tuner.seconds, "No round starts after this long")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  command.callback([=] {
    options->compiler.targets = parse_targets(options->target);
    tune(*call, options->compiler, options->tuner);
  });
}

std::shared_ptr<MeasureOptions> add_measurement(CLI::App& command,
                                                void (*measure)(const CallOptions&,
                                                                const MeasureOptions&)) {
  const auto call = add_call_options(command);
  const auto options = std::make_shared<MeasureOptions>();
  allow_invented_inputs(command, *call);
  command.add_option("--seconds", options->seconds, "How long to measure")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  command.callback([=] { measure(*call, *options); });
  return options;
}

int run(int argc, char** argv) {
  CLI::App app("Flambeau compiles PyTorch models to native code, and runs them.", "flambeau");
  app.set_version_flag("--version", FLAMBEAU_VERSION);
  app.require_subcommand(1);
  add_compile(app);
  add_run(app);
  add_measurement(*app.add_subcommand("bench", "Measure latency, throughput, memory and load time"),
                  bench);
  CLI::App& profiler =
      *app.add_subcommand("profile", "Show the time of each kernel, against this machine's limits");
  profiler.add_option("--trace", add_measurement(profiler, profile)->trace,
                      "A JSON file to write, which Perfetto opens");
  add_tune(app);
  app.add_subcommand("ops", "List the operators that have converters")->callback([] {
    std::cout << join(supported_operators(), "\n") << '\n';
  });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return 0;
}

}  // namespace
}  // namespace flambeau

int main(int argc, char** argv) {
  try {
    return flambeau::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "flambeau: " << error.what() << '\n';
    return 1;
  }
}
