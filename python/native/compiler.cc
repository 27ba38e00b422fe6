// The module flambeau._compiler.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "driver/late_weights.h"
#include "driver/methods.h"
#include "frontend/pt2/import.h"
#include "frontend/trace/kv_cache.h"
#include "frontend/trace/tracing.h"
#include "onnx.h"
#include "tools/profile/ideal_cores.h"
#include "tools/quantise/budget.h"
#include "tools/quantise/calibrate.h"
#include "tools/quantise/language.h"
#include "tools/quantise/sensitivity.h"
#include "tracer.h"

namespace flambeau {
namespace {

/// Also lets Ctrl-C stop long work.
void report_progress(std::string_view work, double done) {
  const nb::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  nb::module_::import_("flambeau._progress").attr("report")(std::string(work), done);
}

CompileOptions make_options(const std::string& target, const std::string& precision,
                            const std::optional<std::filesystem::path>& tuning,
                            const std::string& quantize, const std::vector<std::string>& keep,
                            const std::string& prefer,
                            const std::vector<std::filesystem::path>& objects,
                            const std::map<std::string, nb::bytes>& assets) {
  std::map<std::string, std::string> stored;
  for (const auto& [name, data] : assets) stored.try_emplace(name, data.c_str(), data.size());
  return {
      .targets = parse_targets(target),
      .precision = parse_precision(precision),
      .tuning = tuning ? TuningRecords::read(*tuning) : TuningRecords(),
      .quantize = parse_quantisation(quantize),
      .keep = keep,
      .prefer = parse_prefer(prefer),
      .objects = mapped(objects, [](const auto& path) { return std::string(map_file(path).view); }),
      .progress = {report_progress},
      .assets = std::move(stored)};
}

std::vector<Module> taken(const std::vector<Module*>& methods) {
  return mapped(methods, [](Module* method) { return std::move(*method); });
}

std::shared_ptr<const Model> in_memory(int threads, const std::function<void(OutputFile&)>& write) {
  const nb::gil_scoped_release released;
  OutputFile file;
  write(file);
  auto model = std::make_shared<const Model>(file.take(), threads);
  // A model for another processor need not be able to run here.
  if (host_supports(model->variant().target()->string_view())) model->resident();
  return model;
}

std::shared_ptr<const Model> compile_methods(const std::vector<Module*>& methods,
                                             const CompileOptions& options, int threads) {
  return in_memory(threads, [&](OutputFile& file) { compile(taken(methods), options, file); });
}

/// Keeps within `max_error`, or else calibrates. `read(model)` gives each sample's method and
/// arrays.
std::shared_ptr<const Model> compile_measured(const std::vector<Module*>& methods,
                                              const CompileOptions& options, int threads,
                                              std::optional<double> max_error, nb::handle read,
                                              nb::handle warn) {
  const auto read_calls = [read](const Model& model, const SampleVisitor& visit) {
    const nb::gil_scoped_acquire acquired;
    const auto own = std::make_shared<const Model>(model.file(), 1);  // Python may keep it.
    using Calls = std::vector<std::pair<int, nb::list>>;
    for (const auto& [method, arrays] : nb::cast<Calls>(read(own))) {
      visit(method, Arguments(model.function(method), arrays).views);
    }
  };
  const auto show_warning = [warn](const std::string& text) {
    const nb::gil_scoped_acquire acquired;
    warn(text);
  };
  const Samples samples = samples_of(read_calls, show_warning, threads);
  return in_memory(threads, [&](OutputFile& file) {
    if (max_error) return compile_within(*max_error, taken(methods), options, samples, file);
    compile_calibrated(taken(methods), options, samples, file);
  });
}

/// Writes straight to the disk, so that the weights are never all in memory. `calibration` has the
/// first two arguments of `language_samples`.
void write_language_model(const std::vector<Module*>& methods, CompileOptions options,
                          const stored::GenerationT* generation,
                          std::map<std::string, std::string> assets,
                          const std::filesystem::path& path,
                          const std::optional<std::pair<std::vector<Ints>, Ints>>& calibration,
                          int threads) {
  if (generation != nullptr) {  // An encoder has none.
    options.generation = std::make_shared<const stored::GenerationT>(*generation);
  }
  options.assets = std::move(assets);
  OutputFile file(path);
  if (calibration) {
    Samples samples = language_samples(calibration->first, calibration->second, options.progress);
    samples.threads = threads;
    samples.scratch = path.parent_path();
    compile_calibrated(taken(methods), options, samples, file);
  } else {
    compile(taken(methods), options, file);
  }
  file.commit();
}

std::shared_ptr<const Model> compile_late(const Module& module,
                                          const std::map<std::string, bool>& weights,
                                          const CompileOptions& options, int threads) {
  return in_memory(threads, [&](OutputFile& file) {
    compile_with_late_weights(module, weights, options, file);
  });
}

using Operators = std::map<std::string, nb::callable>;

/// The weights are borrowed from `storages`.
void add_weights(pt2::Program& program, const std::string& json,
                 const std::map<std::string, HostArray>& storages) {
  pt2::add_weights(program, json,
                   [&](const std::string& name) { return bytes_of(storages.at(name)); });
}

Module import_with(const pt2::Program& program, const Operators& operators, Probes* probes) {
  CustomOperators custom;
  for (const auto& [name, function] : operators) custom.emplace(name, python_converter(function));
  Module module = import_program(program, custom, probes);
  commit_cache_steps(module.main);
  return module;
}

/// `inputs()` returns new arrays for each call.
Workload workload_of(const nb::callable& inputs) {
  return [inputs](Session& session) {
    session.set_random({0});  // Builds are compared, so they must draw the same numbers.
    return session.run(Arguments(session.model().function(), nb::cast<nb::list>(inputs())).views);
  };
}

/// `values` has PyTorch's tensors by name, row-major.
std::optional<Difference> verify_program(const pt2::Program& program, const Operators& operators,
                                         const CompileOptions& options, const nb::callable& inputs,
                                         const nb::dict& values, std::optional<double> tolerance) {
  Probes probes;
  const Module module = import_with(program, operators, &probes);
  const ValueSet drawn = random_values(module.main);
  std::erase_if(probes, [&](const Probe& probe) {
    return !values.contains(probe.name.c_str()) || drawn.contains(probe.value);
  });
  const auto expected = mapped(probes, [&](const Probe& probe) {
    const auto array = nb::cast<HostArray>(values[probe.name.c_str()]);
    invariant(array.itemsize() == static_cast<size_t>(size_of(probe.value.dtype())));
    return TensorView{const_cast<void*>(array.data()),
                      probe.value.dtype(),
                      {array.shape_ptr(), array.shape_ptr() + array.ndim()}};
  });
  return first_difference(module, probes, expected, {options, workload_of(inputs), tolerance});
}

void bind_findings(nb::module_& module) {
  nb::class_<QuantisationReport>(module, "QuantisationReport")
      .def_ro("outputs", &QuantisationReport::outputs)
      .def_ro("layers", &QuantisationReport::layers)
      .def_prop_ro("message", [](const QuantisationReport& report) { return describe(report); });
  nb::class_<Difference>(module, "Difference")
      .def_ro("name", &Difference::name)
      .def_ro("is_in_converter", &Difference::is_in_converter)
      .def_prop_ro("origin",
                   [](const Difference& d) {
                     return std::vector{d.origin.op, d.origin.module, d.origin.location,
                                        d.origin.source};
                   })
      .def_prop_ro("message", [](const Difference& d) { return describe(d); });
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
           nb::arg("tuning").none(), nb::arg("quantize"), nb::arg("keep"), nb::arg("prefer"),
           nb::arg("objects"), nb::arg("assets"))
      .def("note_on_growth", [](const CompileOptions& options, const Model& model) {
        return note_on_growth(model.file(), options);
      });
  nb::class_<Module>(module, "Module")
      .def_rw("name", &Module::name)
      .def("declare_object", declare_object)
      .def("fingerprint", fingerprint)
      .def(
          "verify",
          [](const Module& program, const CompileOptions& options, const nb::callable& inputs,
             std::optional<double> tolerance) {
            return first_difference(program, {options, workload_of(inputs), tolerance});
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def("measure_quantisation",
           [](const Module& program, const CompileOptions& options, const nb::callable& inputs) {
             return measure_quantisation(program, {options, workload_of(inputs)});
           });
  nb::class_<pt2::Program>(module, "Program")
      .def_static("parse", [](const std::string& json) { return pt2::parse_program(json); })
      .def("missing_operators", missing_operators)
      .def("add_weights", add_weights)
      .def("to_module",
           [](const pt2::Program& program, const Operators& operators) {
             return import_with(program, operators, nullptr);
           })
      .def("verify", verify_program, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<IdealCores>(module, "IdealCores")
      .def(nb::init<Session&>(), nb::keep_alive<1, 2>())
      .def_prop_ro("seconds_in_launches", &IdealCores::seconds_in_launches)
      .def("serial_and_parallel_seconds", [](const IdealCores& cores) {
        std::vector<double> sums(2);
        for (const auto& [launch, times] : cores.times()) {
          sums[0] += times.serial;
          sums[1] += times.parallel;
        }
        return sums;
      });
  bind_findings(module);
  module.def("is_onnx_model", is_onnx_model);
  module.def("read_module", read_module, nb::call_guard<nb::gil_scoped_release>());
  module.def("require_method_name", require_method_name);
  module.def("as_methods", as_methods);
  module.def("compile", compile_methods);
  module.def("compile_measured", compile_measured, nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg());
  module.def("write_language_model", write_language_model, nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::call_guard<nb::gil_scoped_release>());
  module.def("compile_with_late_weights", compile_late);
  module.def("looks_learned", [](const HostArray& x) { return looks_learned(bytes_of(x)); });
  module.def("is_supported", is_supported);
  bind_onnx(module);
  bind_tracer(module);
}
