// One call of a model, put together from the command line.
#pragma once

#include "runtime/session.h"

namespace flambeau {

struct CallOptions {
  std::string model;
  std::vector<std::string> npy_inputs;  ///< Each is "name=path".
  std::string safetensors_inputs;
  int threads = 0;
  /// Whether an input that is not given is made up: floats at random, and anything else ones.
  bool invents_inputs = false;
  std::vector<std::string>
      shapes;  ///< Of made-up inputs, each "name=2,128". By default, the example's.
};

class Call {
 public:
  /// Throws an InputError if an input is missing, unknown or given twice.
  Call(std::shared_ptr<const Model> model, const CallOptions& options);

  /// "x: float32 [2, 128]"
  std::string describe_inputs() const;

  Session& session() { return session_; }
  std::vector<OutputTensor> run() { return session_.run(inputs_); }
  /// Writes the outputs, and the new value of each input that the model writes to.
  void save(const std::vector<OutputTensor>& outputs, const std::filesystem::path& path) const;

 private:
  Session session_;
  std::vector<OutputTensor> memory_;
  std::vector<TensorView> inputs_;
};

}  // namespace flambeau
