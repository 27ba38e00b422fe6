// The module flambeau._runtime.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "runtime/inputs.h"
#include "runtime/session.h"

namespace nb = nanobind;

namespace flambeau {
namespace {

using Borrowed = nb::ndarray<nb::ro>;

/// The view is valid while `held` is.
TensorView view_of(nb::handle object, const stored::Port& port, Borrowed& held) {
  if (!nb::try_cast(object, held, false) || held.device_type() != nb::device::cpu::value) {
    throw InputError(cat("input '", port.name()->str(), "': expected ", describe(port),
                         " in the CPU's memory, got another kind of array"));
  }
  TensorView view{const_cast<void*>(held.data()),
                  from_dlpack(held.dtype().code, held.dtype().bits, port),
                  {held.shape_ptr(), held.shape_ptr() + held.ndim()},
                  {held.stride_ptr(), held.stride_ptr() + held.ndim()}};
  view.read_only = port.written() && nb::hasattr(object, "flags") &&
                   !nb::cast<bool>(object.attr("flags").attr("writeable"));
  return view;
}

nb::object to_numpy(OutputTensor output) {
  if (output.dtype == DType::BF16) {
    throw InputError("NumPy has no bfloat16 for the result; pass torch tensors");
  }
  const std::vector<size_t> shape(output.shape.begin(), output.shape.end());
  const nb::dlpack::dtype dtype{dlpack_code(output.dtype),
                                static_cast<uint8_t>(8 * size_of(output.dtype)), 1};
  auto* memory = new Allocation(std::move(output.memory));
  const nb::capsule owner(memory, [](void* p) noexcept { delete static_cast<Allocation*>(p); });
  return nb::ndarray<nb::numpy>(memory->data(), shape.size(), shape.data(), owner, nullptr, dtype)
      .cast();
}

nb::object to_capsule(OutputTensor output) {
  return nb::steal(PyCapsule_New(to_dlpack(std::move(output)), "dltensor", [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor") == 0) return;  // A consumer renames it.
    auto* tensor = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    tensor->deleter(tensor);
  }));
}

nb::list run(Session& session, const nb::list& arrays, bool as_numpy) {
  const auto& ports = *session.model().function().inputs();
  invariant(arrays.size() == ports.size());
  std::vector<Borrowed> held(ports.size());
  std::vector<TensorView> inputs;
  inputs.reserve(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    inputs.push_back(view_of(arrays[i], *ports[i], held[i]));
  }
  std::vector<OutputTensor> outputs;
  {
    const nb::gil_scoped_release released;
    outputs = session.run(inputs);
  }
  nb::list results;
  for (OutputTensor& output : outputs) {
    results.append((as_numpy ? to_numpy : to_capsule)(std::move(output)));
  }
  return results;
}

void translate_errors(const std::exception_ptr& thrown, void* /*unused*/) {
  const auto raise = [](const char* name, const Error& error) {
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
    PyErr_SetObject(nb::module_::import_("flambeau._errors").attr(name).ptr(), message.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const UnsupportedError& error) {
    raise("UnsupportedError", error);
  } catch (const InputError& error) {
    raise("InputError", error);
  } catch (const FormatError& error) {
    raise("FormatError", error);
  } catch (const Error& error) {
    raise("Error", error);
  }
}

std::vector<std::string> names_of(
    const flatbuffers::Vector<flatbuffers::Offset<stored::Port>>& ports) {
  return mapped(ports, [](const stored::Port* port) { return port->name()->str(); });
}

}  // namespace
}  // namespace flambeau

NB_MODULE(_runtime, module) {
  using namespace flambeau;
  nb::register_exception_translator(translate_errors);
  nb::class_<Model>(module, "Model")
      .def_static("load", &Model::load, nb::call_guard<nb::gil_scoped_release>())
      .def(
          "save",
          [](const Model& model, const std::filesystem::path& path) {
            write_file(path, model.file().view);
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("structure",
                   [](const Model& model) { return model.function().structure()->str(); })
      .def_prop_ro("inputs",
                   [](const Model& model) { return names_of(*model.function().inputs()); })
      .def_prop_ro("outputs",
                   [](const Model& model) { return names_of(*model.function().outputs()); })
      .def_prop_ro("kernels",
                   [](const Model& model) {
                     return mapped(*model.variant().kernels(),
                                   [](const flatbuffers::String* name) { return name->str(); });
                   })
      .def_prop_ro("has_state", &Model::has_state);
  nb::class_<Session>(module, "Session")
      .def(nb::init<std::shared_ptr<const Model>>())
      .def("run", run)
      .def("reset", &Session::reset);
}
