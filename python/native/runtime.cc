// The module flambeau._runtime.
#include <dlfcn.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "abi/container.h"
#include "arrays.h"
#include "base/error.h"
#include "base/quantisation.h"
#include "base/target.h"
#include "generate.h"
#include "runtime/kv_cache/paged_cache.h"
#include "runtime/vm/session.h"

namespace flambeau {
namespace {

nb::object to_numpy(OutputTensor output) {
  if (output.dtype == DType::BF16 || is_float8(output.dtype)) {
    throw InputError(
        cat("NumPy has no ", long_name(output.dtype), " for the result; pass torch tensors"));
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

/// Lets Ctrl-C stop a call. Taking the GIL may block, so signals are checked only at intervals.
std::function<void()> signal_checker() {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{200};
  return [due = Clock::now() + kInterval]() mutable {
    if (Clock::now() < due) return;
    const nb::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    due = Clock::now() + kInterval;
  };
}

nb::list run(Session& session, int function, const nb::list& arrays, bool as_numpy) {
  const Arguments inputs(session.model().function(function), arrays);
  session.set_interrupt(signal_checker());
  std::vector<OutputTensor> outputs;
  {
    const nb::gil_scoped_release released;
    outputs = session.run(inputs.views, function);
  }
  nb::list results;
  for (OutputTensor& output : outputs) {
    if (output.object.get() != nullptr) {
      results.append(std::move(output.object));
    } else {
      results.append((as_numpy ? to_numpy : to_capsule)(std::move(output)));
    }
  }
  return results;
}

void translate_errors(const std::exception_ptr& thrown, void* /*unused*/) {
  const auto raise = [](const char* name, const Error& error) {
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
    const nb::object raised = nb::module_::import_("flambeau._errors").attr(name)(message);
    if (dynamic_cast<const DataError*>(&error) != nullptr) raised.attr("_is_on_data") = true;
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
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

std::vector<std::string> names_of(const Ports& ports) {
  return mapped(ports, [](const stored::Port* port) { return port->name()->str(); });
}

struct FunctionInfo {
  std::string name, structure;
  std::vector<std::string> inputs, outputs;
  std::vector<bool> written;
  bool draws;  ///< Whether it draws random numbers.
};

std::vector<FunctionInfo> functions_of(const Model& model) {
  return mapped(*model.variant().functions(), [](const stored::Function* f) {
    return FunctionInfo{
        f->name()->str(),
        f->structure()->str(),
        names_of(*f->inputs()),
        names_of(*f->outputs()),
        mapped(*f->inputs(), [](const stored::Port* port) { return port->written(); }),
        draws_random_numbers(*f)};
  });
}

nb::bytes to_bytes(std::string_view data) { return nb::bytes(data.data(), data.size()); }

std::shared_ptr<const Model> from_bytes(const nb::bytes& data, int threads) {
  auto model =
      std::make_shared<const Model>(Bytes::aligned_copy({data.c_str(), data.size()}), threads);
  model->verify_weights();
  return model;
}

/// The file of the runtime's shared library.
std::filesystem::path library_path() {
  Dl_info found{};
  invariant(dladdr(reinterpret_cast<const void*>(&checksum), &found) != 0);
  return found.dli_fname;
}

ObjectRef make_cache(int64_t layers, int64_t kv_heads, int64_t head_dim, int64_t pages,
                     int64_t window, const std::string& dtype) {
  const std::optional<DType> parsed = parse_dtype(dtype);
  if (!parsed) throw InputError(cat("there is no dtype '", dtype, "'"));
  return PagedCache::make(layers, {{}, kv_heads, head_dim, window, *parsed, pages});
}

void bind_objects(nb::module_& module) {
  using Cache = const ObjectRef&;
  using Lock = PagedCache::Lock;
  nb::class_<ObjectRef>(module, "Object")
      .def_prop_ro("type", [](const ObjectRef& object) { return std::string(object.type()); })
      .def_prop_ro("address", [](const ObjectRef& object) {
        return reinterpret_cast<uintptr_t>(object.get());
      });
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.def("cache_create", make_cache);
  module.def("cache_add", [](Cache cache) { return Lock(cache).add(); });
  module.def("cache_fork", [](Cache cache, int64_t id) { return Lock(cache).fork(id); });
  module.def("cache_remove", [](Cache cache, int64_t id) { Lock(cache).remove(id); });
  module.def("cache_roll_back",
             [](Cache cache, int64_t id, int64_t tokens) { Lock(cache).roll_back(id, tokens); });
  module.def("cache_length", [](Cache cache, int64_t id) { return Lock(cache).length(id); });
  module.def("cache_free_pages", [](Cache cache) { return Lock(cache).free_pages(); });
}

}  // namespace
}  // namespace flambeau

NB_MODULE(_runtime, module) {
  using namespace flambeau;
  nb::set_leak_warnings(false);  // PyTorch keeps what it has traced or compiled until the very end.
  nb::register_exception_translator(translate_errors);
  bind_objects(module);
  std::vector<std::string> names, with_four_bits;
  for (const std::string_view name : kQuantisationNames) {
    if (has_four_bits(static_cast<Quantisation>(names.size()))) with_four_bits.emplace_back(name);
    names.emplace_back(name);
  }
  module.attr("QUANTISATIONS") = names;
  module.attr("FOUR_BITS") = with_four_bits;
  module.def("library_path", library_path);
  module.def(
      "checksum", [](const std::filesystem::path& path) { return checksum(map_file(path).view); },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("resolve_targets", [](const std::string& list) {
    return mapped(parse_targets(list), [](const Target& target) { return target.name; });
  });
  module.def("suits_host", [](const std::string& list) {
    // The least capable come first, so that Linux is asked for AMX only if nothing else would do.
    const std::vector<Target> targets = parse_targets(list);
    return std::any_of(targets.rbegin(), targets.rend(), [](const Target& target) {
      return target.is_gpu() || host_supports(target.name);
    });
  });
  nb::class_<FunctionInfo>(module, "Function")
      .def_ro("name", &FunctionInfo::name)
      .def_ro("structure", &FunctionInfo::structure)
      .def_ro("inputs", &FunctionInfo::inputs)
      .def_ro("outputs", &FunctionInfo::outputs)
      .def_ro("written", &FunctionInfo::written)
      .def_ro("draws", &FunctionInfo::draws);
  nb::class_<Model>(module, "Model")
      .def_static(
          "load",
          [](const std::filesystem::path& path, int threads, bool verify, bool mmap) {
            return Model::load(path, {threads, verify, mmap});
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def(
          "save",
          [](const Model& model, const std::filesystem::path& path) {
            write_file(path, model.file().view);
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def_static("from_bytes", from_bytes)
      .def("to_bytes", [](const Model& model) { return to_bytes(model.file().view); })
      .def("asset",
           [](const Model& model, const std::string& name) -> nb::object {
             const std::optional<std::string_view> data = model.asset(name);
             return data ? nb::object(to_bytes(*data)) : nb::none();
           })
      .def_prop_ro("functions", functions_of)
      .def_prop_ro("kernels",
                   [](const Model& model) {
                     return mapped(*model.variant().kernels(),
                                   [](const flatbuffers::String* name) { return name->str(); });
                   })
      .def_prop_ro("target", [](const Model& model) { return model.variant().target()->str(); })
      .def_prop_ro("device", [](const Model& model) { return model.resident().device().name(); })
      .def_prop_ro("has_state", &Model::has_state);
  bind_generation(module);
  nb::class_<Session>(module, "Session")
      .def(nb::init<std::shared_ptr<const Model>>())
      .def("run", run)
      .def("set_stream", [](Session& session,
                            uintptr_t stream) { session.set_stream(std::bit_cast<void*>(stream)); })
      .def("reset", &Session::reset)
      .def_prop_ro("draws", [](const Session& session) { return session.random().draws; })
      .def(
          "set_random",
          [](Session& session, std::optional<uint64_t> seed, uint64_t draws) {
            session.set_random({seed, draws});
          },
          nb::arg().none(), nb::arg())
      .def("state", [](const Session& session) { return mapped(session.state(), to_bytes); })
      .def("set_state", [](Session& session, const std::vector<nb::bytes>& state) {
        session.set_state(mapped(
            state, [](const nb::bytes& each) { return std::string(each.c_str(), each.size()); }));
      });
}
