#include "base/error.h"
#include "flambeau/flambeau.h"
#include "runtime/inputs.h"
#include "runtime/session.h"

struct FlambeauModel {
  std::shared_ptr<const flambeau::Model> model;
};

struct FlambeauSession {
  flambeau::Session session;
};

namespace flambeau {
namespace {

thread_local std::string last_error;

/// No exception may cross into C.
template <class Action>
FlambeauStatus attempt(Action action) {
  const auto failed = [](const std::exception& error, FlambeauStatus status) {
    last_error = error.what();
    return status;
  };
  try {
    action();
    return FLAMBEAU_OK;
  } catch (const UnsupportedError& error) {
    return failed(error, FLAMBEAU_UNSUPPORTED_ERROR);
  } catch (const InputError& error) {
    return failed(error, FLAMBEAU_INPUT_ERROR);
  } catch (const FormatError& error) {
    return failed(error, FLAMBEAU_FORMAT_ERROR);
  } catch (const std::exception& error) {
    return failed(error, FLAMBEAU_ERROR);
  }
}

template <class T>
T* non_null(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw InputError(cat(name, " is null"));
  return pointer;
}

using Ports = flatbuffers::Vector<flatbuffers::Offset<stored::Port>>;

const char* name_at(const Ports& ports, size_t position) {
  return position < ports.size() ? ports[position]->name()->c_str() : nullptr;
}

TensorView view_of(const DLTensor& tensor, const stored::Port& port) {
  if (tensor.device.device_type != kDLCPU || tensor.dtype.lanes != 1 || tensor.ndim < 0 ||
      (tensor.ndim > 0 && tensor.shape == nullptr)) {
    throw InputError(
        cat("input '", port.name()->str(), "': expected a plain tensor in the CPU's memory"));
  }
  TensorView view{
      tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset,
      from_dlpack(tensor.dtype.code, tensor.dtype.bits, port),
      {tensor.shape, tensor.shape + tensor.ndim}};
  if (tensor.strides != nullptr) view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  return view;
}

void run(Session& session, std::span<const DLTensor> inputs, std::span<DLManagedTensor*> outputs) {
  const stored::Function& function = session.model().function();
  if (outputs.size() != function.outputs()->size()) {
    throw InputError(
        cat("expected room for ", function.outputs()->size(), " outputs, got ", outputs.size()));
  }
  std::vector<TensorView> views(inputs.size());  // The session objects if the count is wrong.
  for (size_t i = 0; i < std::min<size_t>(inputs.size(), function.inputs()->size()); ++i) {
    views[i] = view_of(inputs[i], *function.inputs()->Get(i));
  }
  auto next = outputs.begin();
  for (OutputTensor& output : session.run(views)) *next++ = to_dlpack(std::move(output));
}

}  // namespace
}  // namespace flambeau

using flambeau::attempt;
using flambeau::non_null;

const char* flambeau_last_error() { return flambeau::last_error.c_str(); }

FlambeauStatus flambeau_model_load(const char* path, int threads, FlambeauModel** model) {
  return attempt([&] {
    FlambeauModel*& result = *non_null(model, "model");
    result = new FlambeauModel{flambeau::Model::load(non_null(path, "path"), threads)};
  });
}

void flambeau_model_free(FlambeauModel* model) { delete model; }

size_t flambeau_model_input_count(const FlambeauModel* model) {
  return model == nullptr ? 0 : model->model->function().inputs()->size();
}

size_t flambeau_model_output_count(const FlambeauModel* model) {
  return model == nullptr ? 0 : model->model->function().outputs()->size();
}

const char* flambeau_model_input_name(const FlambeauModel* model, size_t position) {
  return model == nullptr ? nullptr
                          : flambeau::name_at(*model->model->function().inputs(), position);
}

const char* flambeau_model_output_name(const FlambeauModel* model, size_t position) {
  return model == nullptr ? nullptr
                          : flambeau::name_at(*model->model->function().outputs(), position);
}

FlambeauStatus flambeau_session_create(const FlambeauModel* model, FlambeauSession** session) {
  return attempt([&] {
    FlambeauSession*& result = *non_null(session, "session");
    result = new FlambeauSession{flambeau::Session(non_null(model, "model")->model)};
  });
}

void flambeau_session_free(FlambeauSession* session) { delete session; }

FlambeauStatus flambeau_session_reset(FlambeauSession* session) {
  return attempt([&] { non_null(session, "session")->session.reset(); });
}

FlambeauStatus flambeau_session_run(FlambeauSession* session, const DLTensor* inputs,
                                    size_t input_count, DLManagedTensor** outputs,
                                    size_t output_count) {
  return attempt([&] {
    if (input_count != 0) non_null(inputs, "inputs");
    if (output_count != 0) non_null(outputs, "outputs");
    flambeau::run(non_null(session, "session")->session, {inputs, input_count},
                  {outputs, output_count});
  });
}
