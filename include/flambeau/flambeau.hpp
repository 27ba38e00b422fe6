// A C++17 wrapper of the C API, with RAII handles and exceptions.
#ifndef FLAMBEAU_FLAMBEAU_HPP_
#define FLAMBEAU_FLAMBEAU_HPP_

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "flambeau/flambeau.h"

namespace flambeau {    // NOLINT(modernize-concat-nested-namespaces): that needs C++20.
inline namespace api {  // Keeps these symbols apart from those of the library's own classes.

class Error : public std::runtime_error {
 public:
  explicit Error(FlambeauStatus status)
      : std::runtime_error(flambeau_last_error()), status_(status) {}
  FlambeauStatus status() const { return status_; }

 private:
  FlambeauStatus status_;
};

/// Throws unless a function of the C API succeeded.
inline void check(FlambeauStatus status) {
  if (status != FLAMBEAU_OK) throw Error(status);
}

struct Release {
  void operator()(FlambeauModel* model) const { flambeau_model_free(model); }
  void operator()(FlambeauSession* session) const { flambeau_session_free(session); }
  void operator()(FlambeauObject* object) const { flambeau_object_release(object); }
  void operator()(DLManagedTensor* tensor) const { tensor->deleter(tensor); }
};

using Tensor = std::unique_ptr<DLManagedTensor, Release>;
/// Owns one reference.
using Object = std::unique_ptr<FlambeauObject, Release>;

/// Immutable: any number of threads may share one. Copies share it too.
class Model {
 public:
  explicit Model(const std::string& path, int threads = 0)
      : Model(path, FlambeauLoadOptions{sizeof(FlambeauLoadOptions), threads, 0, 0}) {}
  Model(const std::string& path, const FlambeauLoadOptions& options) {
    FlambeauModel* model = nullptr;
    check(flambeau_model_load_with(path.c_str(), &options, &model));
    model_.reset(model, Release());
  }

  void verify() const { check(flambeau_model_verify(get())); }
  std::vector<std::string> input_names() const { return names(flambeau_model_input_name); }
  std::vector<std::string> output_names() const { return names(flambeau_model_output_name); }
  const FlambeauModel* get() const { return model_.get(); }

 private:
  std::vector<std::string> names(const char* (*name)(const FlambeauModel*, size_t)) const {
    std::vector<std::string> all;
    while (const char* next = name(get(), all.size())) all.emplace_back(next);
    return all;
  }

  std::shared_ptr<FlambeauModel> model_;
};

/// Working memory and state. Threads may share it, and it may outlive its Model.
class Session {
 public:
  explicit Session(const Model& model) : output_count_(flambeau_model_output_count(model.get())) {
    FlambeauSession* session = nullptr;
    check(flambeau_session_create(model.get(), &session));
    session_.reset(session);
  }

  std::vector<Tensor> run(const std::vector<DLTensor>& inputs) {
    std::vector<DLManagedTensor*> made(output_count_);
    std::vector<Tensor> outputs(output_count_);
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
  /// For the rest of the C API: other methods, objects and streams.
  FlambeauSession* get() { return session_.get(); }

 private:
  std::unique_ptr<FlambeauSession, Release> session_;
  size_t output_count_;
};

}  // namespace api
}  // namespace flambeau

#endif  // FLAMBEAU_FLAMBEAU_HPP_
