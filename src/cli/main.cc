// The `flambeau` command. It ends with 0 when done, 1 when it refuses, and 2 for bad usage.
#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/inspect.h"
#include "cli/measure.h"
#include "cli/python.h"
#include "cli/terminal.h"
#include "cli/tune.h"
#include "driver/methods.h"
#include "driver/pipeline.h"
#include "frontend/onnx/import.h"
#include "frontend/pt2/import.h"
#include "tools/quantise/budget.h"
#include "tools/quantise/calibrate.h"
#include "tools/quantise/sensitivity.h"

namespace flambeau {
namespace {

CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& purpose,
                      const std::string& example) {
  return *app.add_subcommand(name, purpose)
              ->footer(cat("Example:\n  flambeau ", name, " ", example));
}

/// Returns a function that gives the options, once the command line has been parsed.
std::function<CompileOptions()> add_compiler_options(CLI::App& command) {
  struct Given {
    std::string target = "host", quantize, prefer = "speed", precision = "highest";
    std::vector<std::string> keep;
  };
  const auto options = std::make_shared<Given>();
  command.add_option("--target", options->target,
                     "host, aarch64, cuda, opencl, or a list such as x86-64-v3,x86-64-v4");
  command.add_option(
      "--quantize", options->quantize,
      cat("Multiply integers, which changes the results a little: ", join(kQuantisationNames)));
  command
      .add_option("--keep", options->keep,
                  "A pattern such as 'encoder.*.output', for modules that are not to be quantised")
      ->allow_extra_args(false);
  command.add_option("--prefer", options->prefer,
                     "speed, or size: a smaller file, with slower 3x3 convolutions");
  command.add_option("--precision", options->precision,
                     "highest, high, medium, or a list such as matmul=high,conv=highest");
  return [=] {
    return CompileOptions{.targets = parse_targets(options->target),
                          .precision = parse_precision(options->precision),
                          .quantize = parse_quantisation(options->quantize),
                          .keep = options->keep,
                          .prefer = parse_prefer(options->prefer)};
  };
}

void require_distinct(const std::string& model, const std::string& output) {
  std::error_code ignored;
  require(!std::filesystem::equivalent(model, output, ignored),
          "the output would replace the model itself");
}

/// `given` is either one file, or a list of METHOD=FILE.
std::vector<Module> read_programs(const std::vector<std::string>& given, const std::string& output,
                                  const Shapes& examples) {
  const auto read = [&](const std::string& path) {
    require_distinct(path, output);
    if (!examples.empty() && !is_onnx_model(path)) {
      throw CLI::ValidationError("--shape",
                                 "it is for an ONNX model; an export has examples of its own");
    }
    return read_module(path, examples);
  };
  std::error_code ignored;
  if (given.size() == 1 &&
      (given[0].find('=') == std::string::npos || std::filesystem::exists(given[0], ignored))) {
    return mapped(given, read);
  }
  return as_methods(mapped(given, [&](const std::string& text) {
    const size_t sign = text.find('=');
    if (sign == std::string::npos) {
      throw CLI::ValidationError(text, "expected METHOD=FILE for each of several programs");
    }
    return std::pair(text.substr(0, sign), read(text.substr(sign + 1)));
  }));
}

std::string is_assignment(const std::string& text) {
  return text.find('=') == std::string::npos ? "expected NAME=VALUE" : "";
}

/// Python reads these again. They are declared here for the help, and to refuse them otherwise.
CLI::App& add_checkpoint_options(CLI::App& command) {
  CLI::App& group = *command.add_option_group("For a language model or an encoder");
  group.add_option("--revision")->description("A branch, a tag or a commit on the hub");
  group.add_option("--cache-dtype")->description("The type of the KV cache");
  group.add_option("--calibration")
      ->description("A text file to calibrate int4 or w4a8 on; it may be repeated")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  group.add_flag("--no-calibration")->description("Compile sooner, and round less well");
  return group;
}

/// `arguments` are the whole command's, after the program's name.
void add_compile(CLI::App& app, std::span<char* const> arguments) {
  struct Options {
    std::vector<std::string> inputs, shapes;
    std::string output, stage, tuning;
    bool reference = false;
    std::optional<double> max_error;
    SampleOptions samples;
  };
  static const std::map<std::string, Stage> kStages{
      {"imported", Stage::Imported}, {"graph", Stage::Graph},   {"loops", Stage::Loops},
      {"llvm", Stage::Llvm},         {"source", Stage::Source}, {"asm", Stage::Assembly}};
  static constexpr std::string_view kAfter = "after=";
  const auto options = std::make_shared<Options>();
  CLI::App& command = add_command(
      app, "compile",
      "Compile a .pt2 archive, an ONNX model, a language model or text IR into a .flam file",
      "model.pt2 -o model.flam --target x86-64-v3,x86-64-v4");
  command
      .add_option("model", options->inputs,
                  "An ONNX model or a file from torch.export.save, or several, each as "
                  "METHOD=FILE; or a language "
                  "model or an encoder: a name on the Hugging Face hub, a folder or a GGUF file")
      ->required();
  command.add_option("-o,--output", options->output,
                     "The file to write; a listing goes to the terminal without it");
  const auto compiler_options = add_compiler_options(command);
  command
      .add_option("--shape", options->shapes,
                  "The usual shape of an ONNX model's input, as NAME=1,128. Other sizes still run")
      ->check(is_assignment)
      ->allow_extra_args(false);
  command.add_option("--tuning", options->tuning, "Records that `flambeau tune` wrote");
  command
      .add_option("--emit", options->stage,
                  "Write a listing instead: of a stage, or of the graph after a pass")
      ->check(CLI::IsMember(kStages) | CLI::Validator(
                                           [](const std::string& text) {
                                             return text.starts_with(kAfter)
                                                        ? ""
                                                        : "expected after= and the name of a pass";
                                           },
                                           "after=PASS"));
  command
      .add_option("--max-error", options->max_error,
                  "Give each layer the fastest format that keeps the samples' outputs this close")
      ->excludes("--emit");
  command
      .add_option("--inputs,--samples", options->samples.files,
                  "A sample for --max-error, int4 or w4a8, as a safetensors or .npz file; or as "
                  "METHOD=FILE. It may be repeated")
      ->allow_extra_args(false)
      ->excludes("--emit");
  command
      .add_option("--input", options->samples.named_inputs,
                  "One input of a sample, as NAME=FILE.npy")
      ->check(is_assignment)
      ->allow_extra_args(false)
      ->excludes("--emit");
  command.add_flag("--reference", options->reference,
                   "Optimise nothing: slow, and useful to isolate a fault");
  const CLI::App *own = &command, *for_checkpoints = &add_checkpoint_options(command);
  command.callback([=] {
    if (options->output.empty() && options->stage.empty()) throw CLI::RequiredError("--output");
    if (options->inputs.size() == 1 && names_a_checkpoint(options->inputs[0])) {
      for (const char* name : {"--emit", "--max-error", "--inputs", "--input", "--prefer",
                               "--reference", "--tuning", "--shape"}) {
        if (own->count(name) != 0)
          throw CLI::ValidationError(name, "it is only for a .pt2 archive or an ONNX model");
      }
      hand_over_to_python(arguments);
    }
    if (for_checkpoints->count_all() != 0) {
      throw CLI::ValidationError(options->inputs[0], "an option is only for a language model");
    }
    CompileOptions compiler = compiler_options();
    const Shapes examples = parse_shapes(options->shapes);
    compiler.reference = options->reference;
    if (!options->tuning.empty()) compiler.tuning = TuningRecords::read(options->tuning);
    if (!options->stage.empty()) {
      const std::string text =
          join(read_programs(options->inputs, options->output, examples), "\n",
               [&](const Module& module) {
                 if (kStages.contains(options->stage)) {
                   return listing(module, compiler, kStages.at(options->stage));
                 }
                 return print(optimise(module, compiler, options->stage.substr(kAfter.size())));
               });
      if (!options->output.empty()) return write_file(options->output, text);
      std::cout << text;
      return;
    }
    ProgressBar bar;
    compiler.progress = bar.reporter();
    compiler.progress("reading");
    std::vector<Module> modules = read_programs(options->inputs, options->output, examples);
    OutputFile file(options->output);
    if (options->max_error) {
      compile_within(*options->max_error, std::move(modules), compiler,
                     read_samples(options->samples), file);
    } else if (!options->samples.empty()) {
      compile_calibrated(std::move(modules), compiler, read_samples(options->samples), file);
    } else {
      compile(std::move(modules), compiler, file);
    }
    file.commit();
  });
}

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
  app.set_version_flag("--version", FLAMBEAU_VERSION);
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
