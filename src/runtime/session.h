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
  const KernelArguments* arguments;  ///< Valid while the observer runs.
  std::chrono::steady_clock::time_point start;
  double seconds;
  int64_t operations, bytes;
};

/// Runs one call at a time. A warm call allocates only its outputs.
class Session {
 public:
  explicit Session(std::shared_ptr<const Model> model);

  /// After an InputError the session still works, unless the error says that it needs a reset.
  std::vector<OutputTensor> run(std::span<const TensorView> inputs, int function = 0);
  /// Gives the state its first value again.
  void reset();

  const Model& model() const { return *model_; }

  /// Is told of each launch.
  using Observer = std::function<void(const LaunchRecord&)>;
  void observe(Observer observer) { observer_ = std::move(observer); }

 private:
  /// A weight or an input is borrowed; any other slot points into its own memory.
  struct Slot {
    void* data = nullptr;
    Allocation own;

    void reserve(int64_t bytes) {
      own.reserve(bytes);
      data = own.data();
    }
  };

  void bind(const stored::Port& port, const TensorView& input);
  void execute(const stored::Function& function);
  void launch(const stored::Launch& launch);
  void call(const stored::Call& call);
  /// What a port holds now.
  TensorView view_of(const stored::Port& port) const;
  void set_object(const stored::Port& port, ObjectRef object);
  [[noreturn]] void fail(const stored::Message& message) const;

  std::shared_ptr<const Model> model_;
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
