#include "onnx.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "frontend/onnx/import.h"

namespace flambeau {

namespace nb = nanobind;

void bind_onnx(nb::module_& module) {
  using onnx::Model, onnx::Port;
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Port>(module, "OnnxPort")
      .def_ro("name", &Port::name)
      .def_ro("shape", &Port::shape)
      .def_prop_ro("element", [](const Port& port) { return port.element.name(); })
      .def_prop_ro("dtype", [](const Port& port) {
        return std::string(long_name(port.element.dtype().value_or(DType::F32)));
      });
  nb::class_<Model>(module, "OnnxModel")
      .def_static(
          "read",
          [](const std::filesystem::path& path) { return onnx::parse_model(map_file(path), path); },
          Released())
      .def_static("parse",
                  [](const nb::bytes& data) {
                    return onnx::parse_model(Bytes::own({data.c_str(), data.size()}));
                  })
      .def_prop_ro("inputs", [](const Model& model) { return model.graph.inputs; })
      .def_prop_ro("outputs", [](const Model& model) { return model.graph.outputs; })
      .def_prop_ro("graph_name", [](const Model& model) { return model.graph.name; })
      .def_prop_ro("graph_description", [](const Model& model) { return model.graph.description; })
      .def_ro("producer", &Model::producer)
      .def_ro("domain", &Model::domain)
      .def_ro("description", &Model::description)
      .def_ro("version", &Model::version)
      .def_ro("metadata", &Model::metadata)
      .def_ro("external_files", &Model::external_files)
      .def(
          "to_module",
          [](const Model& model, const Shapes& examples) -> std::optional<Module> {
            try {
              return onnx::import_model(model, examples);
            } catch (const onnx::NeedsShapes&) {
              if (examples.empty()) return std::nullopt;
              throw;
            }
          },
          Released());
}

}  // namespace flambeau
