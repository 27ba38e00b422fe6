// A C++17 wrapper of the C API, with RAII handles and exceptions. See docs/c-api.md.
#ifndef FLAMBEAU_FLAMBEAU_HPP_
#define FLAMBEAU_FLAMBEAU_HPP_

#include <chrono>
#include <map>
#include <optional>
#include <string_view>

#include "flambeau/tensors.hpp"

namespace flambeau {    // NOLINT(modernize-concat-nested-namespaces): that needs C++20.
inline namespace api {  // Keeps these symbols apart from those of the library's own classes.

/// Immutable: any number of threads may share one. Copies share it too.
class Model {
 public:
  explicit Model(const std::string& path, int threads = 0) : Model(path, with_threads(threads)) {}
  Model(const std::string& path, const FlambeauLoadOptions& options) {
    load([&](FlambeauModel** model) {
      return flambeau_model_load_with(path.c_str(), &options, model);
    });
  }
  /// A model that is linked into the program.
  explicit Model(const FlambeauEmbeddedModel& embedded, int threads = 0)
      : Model(embedded, with_threads(threads)) {}
  Model(const FlambeauEmbeddedModel& embedded, const FlambeauLoadOptions& options) {
    load([&](FlambeauModel** model) {
      return flambeau_model_load_embedded(&embedded, &options, model);
    });
  }
  /// From the bytes of a .flam file.
  static Model from_memory(const void* data, size_t size,
                           const FlambeauLoadOptions& options = with_threads(0)) {
    Model made;
    made.load([&](FlambeauModel** model) {
      return flambeau_model_load_memory(data, size, &options, model);
    });
    return made;
  }

  void verify() const { check(flambeau_model_verify(get())); }

  std::vector<FlambeauMethod> methods() const {
    std::vector<FlambeauMethod> all;
    while (const FlambeauMethod* next = flambeau_model_method(get(), all.size())) {
      all.push_back(*next);
    }
    return all;
  }
  /// By default, the first.
  const FlambeauMethod& method(const std::string& name = {}) const {
    const FlambeauMethod* found = nullptr;
    check(flambeau_model_find_method(get(), name.empty() ? nullptr : name.c_str(), &found));
    return *found;
  }
  std::vector<std::string> input_names() const { return names(flambeau_model_input_name); }
  std::vector<std::string> output_names() const { return names(flambeau_model_output_name); }

  std::vector<std::string> asset_names() const { return names(flambeau_model_asset_name); }
  /// Valid as long as the model is.
  std::string_view asset(const std::string& name) const {
    const char* data = nullptr;
    size_t size = 0;
    check(flambeau_model_asset(get(), name.c_str(), &data, &size));
    return {data, size};
  }

  const FlambeauModel* get() const { return model_.get(); }

 private:
  Model() = default;

  static FlambeauLoadOptions with_threads(int threads) {
    return {sizeof(FlambeauLoadOptions), threads, 0, 0};
  }

  template <class Load>
  void load(const Load& into) {
    FlambeauModel* model = nullptr;
    check(into(&model));
    model_.reset(model, Release());
  }

  std::vector<std::string> names(const char* (*name)(const FlambeauModel*, size_t)) const {
    std::vector<std::string> all;
    while (const char* next = name(get(), all.size())) all.emplace_back(next);
    return all;
  }

  std::shared_ptr<FlambeauModel> model_;
};

/// Stops the calls that were given it, from any thread. Copies share one.
class Cancellation {
 public:
  Cancellation() {
    FlambeauCancellation* made = nullptr;
    check(flambeau_cancellation_create(&made));
    cancellation_.reset(made, Release());
  }

  void trigger() const { flambeau_cancellation_trigger(cancellation_.get()); }
  const FlambeauCancellation* get() const { return cancellation_.get(); }

 private:
  std::shared_ptr<FlambeauCancellation> cancellation_;
};

struct CallOptions {
  std::string method = {};  ///< By default, the first.
  std::optional<Cancellation> cancellation = {};
  std::optional<std::chrono::duration<double>> timeout = {};
};

/// Inputs or outputs, by name.
using Views = std::map<std::string, View>;

/// Working memory and state. Threads may share it, and it may outlive its Model.
class Session {
 public:
  explicit Session(Model model) : model_(std::move(model)) {
    FlambeauSession* session = nullptr;
    check(flambeau_session_create(model_.get(), &session));
    session_.reset(session);
  }

  Outputs call(const Views& inputs, const CallOptions& options = {}) {
    const FlambeauMethod& method = model_.method(options.method);
    std::vector<FlambeauArgument> arguments;
    for (const View* x : inputs_in_order(method, inputs)) {
      arguments.push_back({x->tensor(), x->object()});
    }
    std::vector<FlambeauResult> results(method.output_count);
    const FlambeauCallOptions plain = for_c(method, options);
    check(flambeau_session_call_with(get(), &plain, arguments.data(), arguments.size(),
                                     results.data(), results.size()));
    return {method, results};
  }

  /// Writes the results to your own memory.
  void call_into(const Views& inputs, const Views& outputs, const CallOptions& options = {}) {
    const FlambeauMethod& method = model_.method(options.method);
    const std::vector<DLTensor> from = tensors_of(inputs_in_order(method, inputs));
    const std::vector<DLTensor> to =
        tensors_of(in_order("output", method.outputs, method.output_count, outputs));
    const FlambeauCallOptions plain = for_c(method, options);
    check(flambeau_session_run_into_with(get(), &plain, from.data(), from.size(), to.data(),
                                         to.size()));
  }

  using Shapes = std::map<std::string, std::vector<int64_t>>;

  /// The shapes that a call would give, from those of its inputs. It runs nothing.
  Shapes output_shapes(const Shapes& inputs, const std::string& method_name = {}) {
    const FlambeauMethod& method = model_.method(method_name);
    std::vector<DLTensor> tensors;
    for (const auto* shape : in_order("input", method.inputs, method.input_count, inputs)) {
      tensors.push_back({nullptr,
                         {kDLCPU, 0},
                         static_cast<int>(shape->size()),
                         method.inputs[tensors.size()].dtype,
                         const_cast<int64_t*>(shape->data()),
                         nullptr,
                         0});
    }
    Shapes shapes;
    std::vector<int64_t*> places(method.output_count);
    for (size_t i = 0; i < places.size(); ++i) {
      places[i] =
          shapes.try_emplace(method.outputs[i].name, method.outputs[i].rank).first->second.data();
    }
    check(flambeau_session_output_shapes(get(), method.name, tensors.data(), tensors.size(),
                                         places.data(), places.size()));
    return shapes;
  }

  /// These two take DLPack's tensors by position, with any strides and on any device.
  std::vector<Tensor> run(const std::vector<DLTensor>& inputs) {
    std::vector<DLManagedTensor*> made(model_.method().output_count);
    std::vector<Tensor> outputs(made.size());
    check(flambeau_session_run(get(), inputs.data(), inputs.size(), made.data(), made.size()));
    for (size_t i = 0; i < made.size(); ++i) outputs[i].reset(made[i]);
    return outputs;
  }
  void run_into(const std::vector<DLTensor>& inputs, const std::vector<DLTensor>& outputs) {
    check(flambeau_session_run_into(get(), inputs.data(), inputs.size(), outputs.data(),
                                    outputs.size()));
  }

  void reset() { check(flambeau_session_reset(get())); }
  void seed(uint64_t seed) { check(flambeau_session_seed(get(), seed)); }
  /// Gives the working memory back to the system.
  void trim() { check(flambeau_session_trim(get())); }
  /// For the rest of the C API, such as streams.
  FlambeauSession* get() { return session_.get(); }

 private:
  template <class T>
  static std::vector<const T*> in_order(const std::string& role, const FlambeauPort* ports,
                                        size_t count, const std::map<std::string, T>& given) {
    std::vector<const T*> found;
    std::string expected;
    for (size_t i = 0; i < count; ++i) {
      expected.append(i == 0 ? "" : ", ").append(ports[i].name);
      if (const auto entry = given.find(ports[i].name); entry != given.end()) {
        found.push_back(&entry->second);
      }
    }
    if (found.size() != count || given.size() > count) {
      throw Error(FLAMBEAU_INPUT_ERROR, "expected the " + role + "s (" + expected + ")");
    }
    if constexpr (std::is_same_v<T, View>) {
      for (size_t i = 0; i < count; ++i) {
        if (!found[i]->is_const() || (role == "input" && ports[i].is_written == 0)) continue;
        throw Error(FLAMBEAU_INPUT_ERROR,
                    role + " '" + ports[i].name + "': the model writes to it, but it is const");
      }
    }
    return found;
  }

  static std::vector<const View*> inputs_in_order(const FlambeauMethod& method,
                                                  const Views& inputs) {
    return in_order("input", method.inputs, method.input_count, inputs);
  }

  static std::vector<DLTensor> tensors_of(const std::vector<const View*>& views) {
    std::vector<DLTensor> tensors(views.size());
    for (size_t i = 0; i < views.size(); ++i) tensors[i] = views[i]->tensor();
    return tensors;
  }

  static FlambeauCallOptions for_c(const FlambeauMethod& method, const CallOptions& options) {
    // In C a timeout of zero is none, and here it has passed.
    const double seconds = !options.timeout               ? 0
                           : options.timeout->count() > 0 ? options.timeout->count()
                                                          : -1;
    return {sizeof(FlambeauCallOptions), method.name,
            options.cancellation ? options.cancellation->get() : nullptr, seconds};
  }

  Model model_;
  std::unique_ptr<FlambeauSession, Release> session_;
};

}  // namespace api
}  // namespace flambeau

#endif  // FLAMBEAU_FLAMBEAU_HPP_
