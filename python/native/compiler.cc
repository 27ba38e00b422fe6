// The module flambeau._compiler.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "driver/pipeline.h"
#include "importer/import.h"
#include "importer/tracing.h"
#include "runtime/model.h"
#include "tracer.h"

namespace nb = nanobind;

namespace flambeau {
namespace {

CompileOptions make_options(const std::string& target, const std::string& precision,
                            const std::optional<std::filesystem::path>& tuning,
                            const std::string& quantize,
                            const std::vector<std::filesystem::path>& objects) {
  return {.targets = parse_targets(target),
          .precision = precision,
          .tuning = tuning ? TuningRecords::read(*tuning) : TuningRecords(),
          .quantize = quantize,
          .objects =
              mapped(objects, [](const auto& path) { return std::string(map_file(path).view); })};
}

std::shared_ptr<const Model> compile_in_memory(const std::vector<Module*>& methods,
                                               const CompileOptions& options, int threads) {
  const nb::gil_scoped_release released;
  OutputFile file;
  compile(mapped(methods, [](Module* method) { return std::move(*method); }), options, file);
  auto model = std::make_shared<const Model>(file.take(), threads);
  // A model for another processor need not be able to run here.
  if (host_supports(model->variant().target()->string_view())) model->resident();
  return model;
}

/// The weights are borrowed from `storages`.
Module import_with(pt2::Program& program, const std::string& weights_json,
                   const std::map<std::string, HostArray>& storages,
                   const std::map<std::string, nb::callable>& operators) {
  pt2::add_weights(program, weights_json,
                   [&](const std::string& name) { return bytes_of(storages.at(name)); });
  CustomOperators custom;
  for (const auto& [name, function] : operators) custom.emplace(name, python_converter(function));
  Module module = import_program(program, custom);
  commit_cache_steps(module.main);
  return module;
}

void declare_object(Module& module, const std::string& input, const std::string& type) {
  const auto found = std::ranges::find(module.parameters, input, &Parameter::name);
  require(found != module.parameters.end(), "there is no input '", input, "'");
  found->object = type;
}

}  // namespace
}  // namespace flambeau

NB_MODULE(_compiler, module) {
  using namespace flambeau;
  nb::module_::import_("flambeau._runtime");
  nb::class_<CompileOptions>(module, "Options")
      .def(nb::new_(&make_options), nb::arg("target"), nb::arg("precision"),
           nb::arg("tuning").none(), nb::arg("quantize"), nb::arg("objects"));
  nb::class_<Module>(module, "Module").def("declare_object", declare_object);
  nb::class_<pt2::Program>(module, "Program")
      .def_static("parse", [](const std::string& json) { return pt2::parse_program(json); })
      .def("missing_operators", missing_operators)
      .def("to_module", import_with);
  module.def("read_module", read_module, nb::call_guard<nb::gil_scoped_release>());
  module.def("compile", compile_in_memory);
  module.def("is_supported", is_supported);
  bind_tracer(module);
}
