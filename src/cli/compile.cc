#include "cli/compile.h"

#include <iostream>

#include "cli/call.h"
#include "cli/options.h"
#include "cli/python.h"
#include "cli/terminal.h"
#include "driver/methods.h"
#include "driver/object_file.h"
#include "driver/pipeline.h"
#include "tools/quantise/budget.h"
#include "tools/quantise/calibrate.h"

namespace flambeau {
namespace {

const std::map<std::string, Stage> kStages{{"imported", Stage::Imported}, {"graph", Stage::Graph},
                                           {"loops", Stage::Loops},       {"llvm", Stage::Llvm},
                                           {"source", Stage::Source},     {"asm", Stage::Assembly}};
constexpr std::string_view kAfter = "after=";
constexpr const char* kObject = "object";

struct CompileRequest {
  std::vector<std::string> inputs, shapes, assets;
  std::string output, stage, tuning;
  bool reference = false;
  std::optional<double> max_error;
  SampleOptions samples;

  bool wants_listing() const { return !stage.empty() && stage != kObject; }
};

/// Whether `text` is a path alone, and not NAME=PATH.
bool is_plain_path(const std::string& text) {
  std::error_code ignored;
  return text.find('=') == std::string::npos || std::filesystem::exists(text, ignored);
}

/// The inputs are either one file, or a list of METHOD=FILE.
std::vector<Module> read_programs(const CompileRequest& request) {
  const Shapes examples = parse_shapes(request.shapes);
  const auto read = [&](const std::string& path) {
    require_distinct(path, request.output);
    if (!examples.empty() && !is_onnx_model(path)) {
      throw CLI::ValidationError("--shape",
                                 "it is for an ONNX model; an export has examples of its own");
    }
    return read_module(path, examples);
  };
  if (request.inputs.size() == 1 && is_plain_path(request.inputs[0])) {
    return mapped(request.inputs, read);
  }
  return as_methods(mapped(request.inputs, [&](const std::string& text) {
    const size_t sign = text.find('=');
    if (sign == std::string::npos) {
      throw CLI::ValidationError(text, "expected METHOD=FILE for each of several programs");
    }
    return std::pair(text.substr(0, sign), read(text.substr(sign + 1)));
  }));
}

/// Each is NAME=FILE, or a file that keeps its name.
std::map<std::string, std::string> read_assets(const CompileRequest& request) {
  std::map<std::string, std::string> assets;
  for (const std::string& text : request.assets) {
    const bool is_named = !is_plain_path(text);
    const std::filesystem::path path = is_named ? text.substr(text.find('=') + 1) : text;
    const std::string name = is_named ? text.substr(0, text.find('=')) : path.filename().string();
    require_distinct(path, request.output);
    if (!assets.emplace(name, map_file(path).view).second) {
      throw InputError(cat("the asset '", name, "' is given twice"));
    }
  }
  return assets;
}

void write_listing(const CompileRequest& request, const CompileOptions& compiler) {
  const std::string text = join(read_programs(request), "\n", [&](const Module& module) {
    if (kStages.contains(request.stage)) {
      return listing(module, compiler, kStages.at(request.stage));
    }
    return print(optimise(module, compiler, request.stage.substr(kAfter.size())));
  });
  if (!request.output.empty()) return write_file(request.output, text);
  std::cout << text;
}

/// Returns the artifact, which is written unless an object file is wanted.
Bytes compile_programs(const CompileRequest& request, CompileOptions compiler) {
  ProgressBar bar;
  compiler.progress = bar.reporter();
  compiler.progress("reading");
  compiler.assets = read_assets(request);
  std::vector<Module> modules = read_programs(request);
  OutputFile file(request.output);
  if (request.max_error) {
    compile_within(*request.max_error, std::move(modules), compiler, read_samples(request.samples),
                   file);
  } else if (!request.samples.empty()) {
    compile_calibrated(std::move(modules), compiler, read_samples(request.samples), file);
  } else {
    compile(std::move(modules), compiler, file);
  }
  Bytes artifact = file.map();
  if (request.stage != kObject) file.commit();
  return artifact;
}

void refuse_options(const CLI::App& command, std::initializer_list<const char*> names,
                    const std::string& why) {
  for (const char* name : names) {
    if (command.count(name) != 0) throw CLI::ValidationError(name, why);
  }
}

void run_compile(const CLI::App& command, const CompileRequest& request, CompileOptions compiler) {
  const std::string& first = request.inputs[0];
  if (request.stage == kObject && request.inputs.size() == 1 && is_plain_path(first) &&
      looks_like_artifact(map_file(first).view)) {
    if (command.count_all() !=
        command.count("model") + command.count("--emit") + command.count("--output") + 1) {
      throw CLI::ValidationError(first, "it is compiled already, and takes no options");
    }
    require_distinct(first, request.output);
    return write_object_file(map_file(first), request.output);
  }
  compiler.reference = request.reference;
  if (!request.tuning.empty()) compiler.tuning = TuningRecords::read(request.tuning);
  if (request.wants_listing()) {
    refuse_options(command, {"--max-error", "--inputs", "--input", "--asset"},
                   "it is not for a listing");
    return write_listing(request, compiler);
  }
  const Bytes artifact = compile_programs(request, compiler);
  if (request.stage == kObject) write_object_file(artifact, request.output);
  if (const std::string note = note_on_growth(artifact, compiler); !note.empty()) {
    std::cerr << "flambeau: " << note << '\n';
  }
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

}  // namespace

void add_compile(CLI::App& app, std::span<char* const> arguments) {
  const auto options = std::make_shared<CompileRequest>();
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
                  "Write an object file and its header instead, or a listing: of a stage, or of "
                  "the graph after a pass")
      ->check(CLI::IsMember({kObject}) | CLI::IsMember(kStages) |
              CLI::Validator(
                  [](const std::string& text) {
                    return text.starts_with(kAfter) ? "" : "expected after= and the name of a pass";
                  },
                  "after=PASS"));
  command.add_option(
      "--max-error", options->max_error,
      "Give each layer the fastest format that keeps the samples' outputs this close");
  command
      .add_option("--inputs,--samples", options->samples.files,
                  "A sample for --max-error, int4 or w4a8, as a safetensors or .npz file; or as "
                  "METHOD=FILE. It may be repeated")
      ->allow_extra_args(false);
  command
      .add_option("--input", options->samples.named_inputs,
                  "One input of a sample, as NAME=FILE.npy")
      ->check(is_assignment)
      ->allow_extra_args(false);
  command.add_flag("--reference", options->reference,
                   "Optimise nothing: slow, and useful to isolate a fault");
  command
      .add_option("--asset", options->assets,
                  "A file to store with the model, as FILE or NAME=FILE. It may be repeated")
      ->allow_extra_args(false);
  const CLI::App *own = &command, *for_checkpoints = &add_checkpoint_options(command);
  command.callback([=] {
    if (options->output.empty() && !options->wants_listing()) throw CLI::RequiredError("--output");
    if (options->inputs.size() == 1 && names_a_checkpoint(options->inputs[0])) {
      refuse_options(*own,
                     {"--emit", "--max-error", "--inputs", "--input", "--prefer", "--reference",
                      "--tuning", "--shape", "--asset"},
                     "it is only for a .pt2 archive or an ONNX model");
      hand_over_to_python(arguments);
    }
    if (for_checkpoints->count_all() != 0) {
      throw CLI::ValidationError(options->inputs[0], "an option is only for a language model");
    }
    run_compile(*own, *options, compiler_options());
  });
}

}  // namespace flambeau
