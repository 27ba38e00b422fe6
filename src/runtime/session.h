// The VM, and the memory and state that it keeps between calls.
#pragma once

#include <chrono>
#include <functional>
#include <span>

#include "runtime/memory.h"
#include "runtime/model.h"

namespace flambeau {

struct LaunchRecord {
  const stored::Launch* launch;
  const KernelCall* call;  ///< Valid while the observer runs.
  std::chrono::steady_clock::time_point start;
  double seconds;
  int64_t operations, bytes;
};

/// Runs one call at a time. A warm call allocates only its outputs.
class Session {
 public:
  /// Throws an UnsupportedError if this machine cannot run the model.
  explicit Session(std::shared_ptr<const Model> model);

  /// After an InputError the session still works, unless the error says that it needs a reset.
  /// The outputs stay on a GPU if any input is there, and are then ready in the stream's order.
  std::vector<OutputTensor> run(std::span<const TensorView> inputs, int function = 0);
  /// The same for tensors alone, with the results copied into the caller's, which have any strides.
  void run_into(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                int function = 0);
  /// Gives the state its first value again.
  void reset();
  /// The bytes of each tensor of the state.
  std::vector<std::string> state() const;
  void set_state(const std::vector<std::string>& state);
  /// Puts the work of later calls on a CUDA stream. Other devices ignore it.
  void set_stream(void* stream);

  const Model& model() const { return *model_; }

  /// Is told of each launch.
  using Observer = std::function<void(const LaunchRecord&)>;
  void observe(Observer observer) { observer_ = std::move(observer); }

 private:
  /// A weight or an input is borrowed; any other slot points into its own memory.
  struct Slot {
    void* data = nullptr;
    Allocation own;
    int64_t object = -1;  ///< What it holds, if the VM put it there. Spares a wait for the device.

    void reserve(int64_t bytes, Device& device) {
      own.reserve(bytes, device);
      data = own.data();
      object = -1;
    }
  };

  void require_whole_state() const;
  /// Leaves the results in their slots.
  void compute(const stored::Function& function, std::span<const TensorView> inputs);
  /// Updates the written inputs that had to be copied.
  void write_back(const stored::Function& function, std::span<const TensorView> inputs);
  void bind(const stored::Port& port, const TensorView& input);
  void execute(const stored::Function& function);
  void launch(const stored::Launch& launch);
  void call(const stored::Call& call);
  void take_result(const stored::Call& call, const stored::Port& port, const TensorView& result,
                   bool is_staged);
  OutputTensor take_output(const stored::Port& port, bool to_host);
  int64_t read(int slot) const;
  /// What a port holds now.
  TensorView view_of(const stored::Port& port) const;
  void set_object(const stored::Port& port, ObjectRef object);
  std::string text_of(const stored::Message& message) const;
  [[noreturn]] void fail(const std::string& text) const;

  std::shared_ptr<const Model> model_;
  const Resident& resident_;
  Device* device_;
  std::vector<Slot> slots_;
  Ints registers_;
  std::vector<ObjectRef> objects_;  ///< Those that the running call has met.
  bool state_is_torn_ = false;
  Observer observer_;

  // Reused by each launch.
  std::vector<void*> buffers_;
  Ints scalars_;
  Allocation scratch_;
};

}  // namespace flambeau
