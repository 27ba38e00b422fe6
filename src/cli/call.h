// One call of a model, put together from the command line.
#pragma once

#include "cli/shapes.h"
#include "tools/quantise/samples.h"

namespace flambeau {

struct CallOptions {
  std::string model;
  std::string method;                     ///< By default, the first.
  std::vector<std::string> named_inputs;  ///< Each is "name=path".
  std::string file_of_inputs;
  int threads = 0;
  std::optional<uint64_t> seed;
  /// Whether an input that is not given is made up: random values for floats, and ones for other
  /// types.
  bool invents_inputs = false;
  /// The shapes of made-up inputs, each as "name=2,128".
  std::vector<std::string> shapes;
};

/// Each is "name=2,128".
Shapes parse_shapes(const std::vector<std::string>& given);
Workload workload_of(const CallOptions& options);

struct SampleOptions {
  std::vector<std::string> files;         ///< Each is one call: a path, or "method=path".
  std::vector<std::string> named_inputs;  ///< Together, one more call.

  bool empty() const { return files.empty() && named_inputs.empty(); }
};

/// Throws an InputError if there are none.
Samples read_samples(const SampleOptions& options);

class CallInputs {
 public:
  /// Throws an InputError if an input is missing, unknown or given twice.
  CallInputs(const Model& model, const CallOptions& options);

  /// The method's position in the model.
  int function() const { return function_; }
  const std::vector<TensorView>& views() const { return views_; }
  bool are_written() const { return are_written_; }

 private:
  int function_;
  std::vector<OutputTensor> memory_;
  std::vector<TensorView> views_;
  bool are_written_ = false;
};

class CommandLineCall {
 public:
  CommandLineCall(std::shared_ptr<const Model> model, const CallOptions& options)
      : session_(std::move(model)), inputs_(session_.model(), options) {
    session_.set_random({options.seed});
  }

  /// "x: float32 [2, 128]"
  std::string describe_inputs() const;

  Session& session() { return session_; }
  std::vector<OutputTensor> run() { return session_.run(inputs_.views(), inputs_.function()); }
  /// Writes the outputs, and the new value of each input that the model writes to.
  void save(const std::vector<OutputTensor>& outputs, const std::filesystem::path& path) const;

 private:
  const stored::Function& function() const { return session_.model().function(inputs_.function()); }

  Session session_;
  CallInputs inputs_;
};

}  // namespace flambeau
