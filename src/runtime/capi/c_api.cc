#include "runtime/capi/c_api.h"
#include "base/error.h"
#include "runtime/inputs.h"
#include "runtime/vm/shared_session.h"

struct FlambeauSession {
  flambeau::SharedSession shared;
};

namespace flambeau {
namespace {

thread_local std::string last_error;

const char* name_at(const Ports& ports, size_t position) {
  return position < ports.size() ? ports[position]->name()->c_str() : nullptr;
}

TensorView view_of(const DLTensor& tensor, const PortRef& where) {
  if (tensor.dtype.lanes != 1 || tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    reject(where, "expected a plain tensor");
  }
  TensorView view{
      tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset,
      from_dlpack(tensor.dtype.code, tensor.dtype.bits, where),
      {tensor.shape, tensor.shape + tensor.ndim}};
  view.on_device = is_on_device(tensor.device.device_type, tensor.device.device_id, where);
  if (tensor.strides != nullptr) view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  return view;
}

TensorView view_of(const FlambeauArgument& argument, const PortRef& where) {
  if (argument.object == nullptr) return view_of(argument.tensor, where);
  return {.shape = {}, .object = ObjectRef(argument.object)};
}

template <class Given>
std::vector<TensorView> views_of(std::span<const Given> given, const Ports& ports,
                                 std::string_view role) {
  std::vector<TensorView> views(given.size());  // The session rejects a wrong count.
  for (size_t i = 0; i < std::min<size_t>(given.size(), ports.size()); ++i) {
    views[i] = view_of(given[i], {*ports[i], role});
  }
  return views;
}

void call(Session& session, int position, std::span<const FlambeauArgument> inputs,
          std::span<FlambeauResult> outputs) {
  const stored::Function& function = session.model().function(position);
  if (outputs.size() != function.outputs()->size()) {
    throw InputError(
        cat("expected room for ", function.outputs()->size(), " outputs, got ", outputs.size()));
  }
  const std::vector<TensorView> views = views_of(inputs, *function.inputs(), "input");
  auto next = outputs.begin();
  for (OutputTensor& output : session.run(views, position)) {
    FlambeauObject* object = output.object.release();
    *next++ = {object == nullptr ? to_dlpack(std::move(output)) : nullptr, object};
  }
}

void run(Session& session, std::span<const DLTensor> inputs, std::span<DLManagedTensor*> outputs) {
  for (const stored::Port* port : *session.model().function().outputs()) {
    if (port->object() != nullptr) {
      throw InputError("the model gives an object; use flambeau_session_call");
    }
  }
  std::vector<FlambeauResult> results(outputs.size());
  call(session, 0, mapped(inputs, [](const DLTensor& x) { return FlambeauArgument{x, nullptr}; }),
       results);
  std::ranges::transform(results, outputs.begin(), &FlambeauResult::tensor);
}

void run_into(Session& session, std::span<const DLTensor> inputs,
              std::span<const DLTensor> outputs) {
  const stored::Function& function = session.model().function();
  session.run_into(views_of(inputs, *function.inputs(), "input"),
                   views_of(outputs, *function.outputs(), "output"));
}

FlambeauStatus with_session(FlambeauSession* session, const std::function<void(Session&)>& action) {
  return attempt([&] { non_null(session, "session")->shared.use(action); });
}

}  // namespace

FlambeauStatus status_of(const std::exception& error) {
  last_error = error.what();
  if (dynamic_cast<const UnsupportedError*>(&error) != nullptr) return FLAMBEAU_UNSUPPORTED_ERROR;
  if (dynamic_cast<const InputError*>(&error) != nullptr) return FLAMBEAU_INPUT_ERROR;
  return dynamic_cast<const FormatError*>(&error) != nullptr ? FLAMBEAU_FORMAT_ERROR
                                                             : FLAMBEAU_ERROR;
}

}  // namespace flambeau

using flambeau::attempt;
using flambeau::non_null;
using flambeau::Session;
using flambeau::span_of;
using flambeau::with_session;

const char* flambeau_last_error() { return flambeau::last_error.c_str(); }

FlambeauStatus flambeau_model_load(const char* path, int threads, FlambeauModel** model) {
  const FlambeauLoadOptions options{.size = sizeof options, .threads = threads};
  return flambeau_model_load_with(path, &options, model);
}

FlambeauStatus flambeau_model_load_with(const char* path, const FlambeauLoadOptions* options,
                                        FlambeauModel** model) {
  return attempt([&] {
    FlambeauModel*& result = *non_null(model, "model");
    const FlambeauLoadOptions given = flambeau::whole_options(options);
    result = new FlambeauModel{flambeau::Model::load(
        non_null(path, "path"), {given.threads, given.no_verify == 0, given.mmap != 0})};
  });
}

FlambeauStatus flambeau_model_verify(const FlambeauModel* model) {
  return attempt([&] { non_null(model, "model")->model->verify_weights(); });
}

FlambeauStatus flambeau_model_asset(const FlambeauModel* model, const char* name, const char** data,
                                    size_t* size) {
  return attempt([&] {
    const auto asset = non_null(model, "model")->model->asset(non_null(name, "name"));
    if (!asset) throw flambeau::InputError(flambeau::cat("the model has no asset '", name, "'"));
    *non_null(data, "data") = asset->data();
    *non_null(size, "size") = asset->size();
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
    result = new FlambeauSession{flambeau::SharedSession(non_null(model, "model")->model)};
  });
}

void flambeau_session_free(FlambeauSession* session) { delete session; }

FlambeauStatus flambeau_session_reset(FlambeauSession* session) {
  return with_session(session, &Session::reset);
}

FlambeauStatus flambeau_session_seed(FlambeauSession* session, uint64_t seed) {
  return with_session(session, [&](Session& own) { own.set_random({seed}); });
}

FlambeauStatus flambeau_session_set_stream(FlambeauSession* session, void* stream) {
  return attempt([&] { non_null(session, "session")->shared.set_stream(stream); });
}

FlambeauStatus flambeau_session_run(FlambeauSession* session, const DLTensor* inputs,
                                    size_t input_count, DLManagedTensor** outputs,
                                    size_t output_count) {
  return with_session(session, [&](Session& own) {
    flambeau::run(own, span_of(inputs, input_count, "inputs"),
                  span_of(outputs, output_count, "outputs"));
  });
}

FlambeauStatus flambeau_session_run_into(FlambeauSession* session, const DLTensor* inputs,
                                         size_t input_count, const DLTensor* outputs,
                                         size_t output_count) {
  return with_session(session, [&](Session& own) {
    flambeau::run_into(own, span_of(inputs, input_count, "inputs"),
                       span_of(outputs, output_count, "outputs"));
  });
}

FlambeauStatus flambeau_session_call(FlambeauSession* session, const char* method,
                                     const FlambeauArgument* inputs, size_t input_count,
                                     FlambeauResult* outputs, size_t output_count) {
  return with_session(session, [&](Session& own) {
    flambeau::call(own, own.model().find_function(non_null(method, "method")),
                   span_of(inputs, input_count, "inputs"),
                   span_of(outputs, output_count, "outputs"));
  });
}
