// The C API's functions for a session and its calls.
#include <atomic>

#include "runtime/capi/c_api.h"
#include "runtime/vm/shared_session.h"

struct FlambeauSession {
  flambeau::SharedSession shared;
};

struct FlambeauCancellation {
  std::atomic<bool> is_triggered = false;
};

namespace flambeau {
namespace {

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

void require_room(const stored::Function& function, size_t count) {
  if (count != function.outputs()->size()) {
    throw InputError(
        cat("expected room for ", function.outputs()->size(), " outputs, got ", count));
  }
}

void call(Session& session, int position, std::span<const FlambeauArgument> inputs,
          std::span<FlambeauResult> outputs) {
  const stored::Function& function = session.model().function(position);
  require_room(function, outputs.size());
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

void write_shapes(Session& session, int position, std::span<const DLTensor> inputs,
                  std::span<int64_t* const> places) {
  const stored::Function& function = session.model().function(position);
  require_room(function, places.size());
  const std::vector<Ints> shapes =
      session.output_shapes(views_of(inputs, *function.inputs(), "input"), position);
  for (size_t i = 0; i < shapes.size(); ++i) {
    std::ranges::copy(shapes[i], span_of(places[i], shapes[i].size(), "a shape").begin());
  }
}

FlambeauStatus with_session(FlambeauSession* session, const std::function<void(Session&)>& action) {
  return attempt([&] { non_null(session, "session")->shared.use(action); });
}

Session::Interrupt interrupt_for(const FlambeauCallOptions& options) {
  if (options.cancellation == nullptr && options.timeout_seconds == 0) return {};
  return [options, start = std::chrono::steady_clock::now()] {
    if (options.cancellation != nullptr && options.cancellation->is_triggered) {
      throw Stopped(FLAMBEAU_CANCELLED_ERROR, "the call was cancelled");
    }
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    if (options.timeout_seconds != 0 && !(spent.count() < options.timeout_seconds)) {
      throw Stopped(FLAMBEAU_TIMEOUT_ERROR, "the call ran past its deadline");
    }
  };
}

/// `action` also gets the position of the method.
FlambeauStatus with_options(FlambeauSession* session, const FlambeauCallOptions* given,
                            const std::function<void(Session&, int)>& action) {
  return attempt([&] {
    const FlambeauCallOptions options =
        given == nullptr ? FlambeauCallOptions() : whole_options(given);
    const auto call = [&](Session& own) {
      try {
        action(own, method_position(own.model(), options.method));
      } catch (const Stopped& stopped) {
        throw Stopped(stopped.status, own.with_advice(stopped.what()));
      }
    };
    non_null(session, "session")->shared.use(call, interrupt_for(options));
  });
}

}  // namespace
}  // namespace flambeau

using flambeau::attempt;
using flambeau::non_null;
using flambeau::Session;
using flambeau::span_of;
using flambeau::with_session;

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

FlambeauStatus flambeau_session_trim(FlambeauSession* session) {
  return attempt([&] { non_null(session, "session")->shared.trim(); });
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
  return flambeau_session_run_into_with(session, nullptr, inputs, input_count, outputs,
                                        output_count);
}

FlambeauStatus flambeau_session_run_into_with(FlambeauSession* session,
                                              const FlambeauCallOptions* options,
                                              const DLTensor* inputs, size_t input_count,
                                              const DLTensor* outputs, size_t output_count) {
  return flambeau::with_options(session, options, [&](Session& own, int method) {
    const flambeau::stored::Function& function = own.model().function(method);
    own.run_into(
        flambeau::views_of(span_of(inputs, input_count, "inputs"), *function.inputs(), "input"),
        flambeau::views_of(span_of(outputs, output_count, "outputs"), *function.outputs(),
                           "output"),
        method);
  });
}

FlambeauStatus flambeau_session_call(FlambeauSession* session, const char* method,
                                     const FlambeauArgument* inputs, size_t input_count,
                                     FlambeauResult* outputs, size_t output_count) {
  const FlambeauCallOptions options{.size = sizeof options, .method = method};
  return flambeau_session_call_with(session, &options, inputs, input_count, outputs, output_count);
}

FlambeauStatus flambeau_session_call_with(FlambeauSession* session,
                                          const FlambeauCallOptions* options,
                                          const FlambeauArgument* inputs, size_t input_count,
                                          FlambeauResult* outputs, size_t output_count) {
  return flambeau::with_options(session, options, [&](Session& own, int method) {
    flambeau::call(own, method, span_of(inputs, input_count, "inputs"),
                   span_of(outputs, output_count, "outputs"));
  });
}

FlambeauStatus flambeau_session_output_shapes(FlambeauSession* session, const char* method,
                                              const DLTensor* inputs, size_t input_count,
                                              int64_t* const* shapes, size_t output_count) {
  return with_session(session, [&](Session& own) {
    flambeau::write_shapes(own, flambeau::method_position(own.model(), method),
                           span_of(inputs, input_count, "inputs"),
                           span_of(shapes, output_count, "shapes"));
  });
}

FlambeauStatus flambeau_cancellation_create(FlambeauCancellation** cancellation) {
  return attempt([&] {
    FlambeauCancellation*& result = *non_null(cancellation, "cancellation");
    result = new FlambeauCancellation;
  });
}

void flambeau_cancellation_trigger(FlambeauCancellation* cancellation) {
  if (cancellation != nullptr) cancellation->is_triggered = true;
}

void flambeau_cancellation_free(FlambeauCancellation* cancellation) { delete cancellation; }
