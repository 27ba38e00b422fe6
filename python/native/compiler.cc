// The module flambeau._compiler.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "driver/pipeline.h"
#include "importer/import.h"
#include "runtime/model.h"

namespace nb = nanobind;

namespace flambeau {
namespace {

using Storages = std::map<std::string, nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>>;

struct Options {
  CompileOptions compiler;
  int threads;
};

std::shared_ptr<const Model> compile_in_memory(const std::function<Module()>& read,
                                               const Options& options) {
  const nb::gil_scoped_release released;
  OutputFile file;
  compile(read(), options.compiler, file);
  return std::make_shared<const Model>(file.take(), options.threads);
}

/// The weights are borrowed from `storages`.
Module import_with(pt2::Program& program, const std::string& weights_json,
                   const Storages& storages) {
  pt2::add_weights(program, weights_json, [&](const std::string& name) {
    return Bytes{{static_cast<const char*>(storages.at(name).data()), storages.at(name).nbytes()},
                 nullptr};
  });
  return import_program(program);
}

}  // namespace
}  // namespace flambeau

NB_MODULE(_compiler, module) {
  using namespace flambeau;
  nb::module_::import_("flambeau._runtime");
  nb::class_<Options>(module, "Options")
      .def(
          "__init__",
          [](Options* self, const std::string& target, const std::string& precision,
             const std::optional<std::filesystem::path>& tuning, int threads) {
            new (self) Options{{.targets = parse_targets(target),
                                .precision = precision,
                                .tuning = tuning ? TuningRecords::read(*tuning) : TuningRecords()},
                               threads};
          },
          nb::arg("target"), nb::arg("precision"), nb::arg("tuning").none(), nb::arg("threads"));
  module.def("compile_file", [](const std::filesystem::path& path, const Options& options) {
    return compile_in_memory([&] { return read_module(path); }, options);
  });
  nb::class_<pt2::Program>(module, "Program")
      .def_static("parse", [](const std::string& json) { return pt2::parse_program(json); })
      .def("missing_operators", missing_operators)
      .def("compile", [](pt2::Program& program, const std::string& weights,
                         const Storages& storages, const Options& options) {
        return compile_in_memory([&] { return import_with(program, weights, storages); }, options);
      });
  module.def("is_supported", is_supported);
}
