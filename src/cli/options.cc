#include "cli/options.h"

#include "base/error.h"

namespace flambeau {

CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& purpose,
                      const std::string& example) {
  return *app.add_subcommand(name, purpose)
              ->footer(cat("Example:\n  flambeau ", name, " ", example));
}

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

void require_distinct(const std::string& input, const std::string& output) {
  std::error_code ignored;
  require(!std::filesystem::equivalent(input, output, ignored), "the output would replace ", input,
          ", which is an input");
}

std::string is_assignment(const std::string& text) {
  return text.find('=') == std::string::npos ? "expected NAME=VALUE" : "";
}

}  // namespace flambeau
