// A caller's working memory and state, and the second half of the VM, which replays the planner's
// lists of commands. session.cc begins and ends a call, and replay.cc has what lies between.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <span>

#include "runtime/devices/executor.h"
#include "runtime/transfer.h"
#include "runtime/vm/planner.h"
#include "runtime/vm/recorder.h"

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
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// After an InputError the session still works, unless the error says that it needs a reset.
  /// The outputs stay on a GPU if any input is there, and are then ready in the stream's order.
  std::vector<OutputTensor> run(std::span<const TensorView> inputs, int function = 0);
  /// The same for tensors alone, with the results copied into the caller's, which have any strides.
  void run_into(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                int function = 0);
  /// Gives the state its first value again, and starts the random numbers of a seed anew.
  void reset();
  /// A call that fails uses up none of its numbers.
  const RandomStream& random() const { return random_; }
  void set_random(const RandomStream& random) { random_ = random; }
  /// The bytes of each tensor of the state.
  std::vector<std::string> state() const;
  void set_state(const std::vector<std::string>& state);
  /// Puts the work of later calls on a CUDA stream. Other devices ignore it.
  void set_stream(void* stream);

  const Model& model() const { return *model_; }

  /// Is told of each launch.
  using Observer = std::function<void(const LaunchRecord&)>;
  void observe(Observer observer) { observer_ = std::move(observer); }

  /// Runs each launch in the device's place.
  using Launcher = std::function<void(const stored::Launch&, const KernelCall&)>;
  void set_launcher(Launcher launcher) { launcher_ = std::move(launcher); }

  /// Is called often while a call runs, on the calling thread. It may throw to stop the call.
  using Interrupt = std::function<void()>;
  void set_interrupt(Interrupt interrupt) { interrupt_ = std::move(interrupt); }

 private:
  /// A weight or an input is borrowed; any other slot points into its own memory.
  struct Slot {
    void* data = nullptr;
    Allocation own;
    int64_t object = -1;  ///< What it holds, if the VM put it there. Spares a wait for the device.
    /// So does this: the caller's own copy of an input that was uploaded, and that is only read.
    void* on_host = nullptr;
    /// The call that last gave it other memory. The next call is likely to do so again.
    int64_t moved_in = 0;
  };

  /// Lets go of what a call holds, however it ends.
  struct EndCall {
    void operator()(Session* session) const {
      session->objects_.clear();
      session->lent_.clear();
      session->early_outputs_.clear();
      session->recorder_.discard();
      session->caller_.reset();
    }
  };

  /// Later work goes in that queue, after all the work so far.
  void move_to(Device& next);
  void require_whole_state() const;
  /// Checks the inputs, and binds them to their slots.
  void begin(const stored::Function& function, std::span<const TensorView> inputs);
  /// Ends a call that has succeeded, and updates the written inputs that had to be copied.
  void commit(const stored::Function& function, std::span<const TensorView> inputs);
  void bind(const stored::Port& port, const TensorView& input);
  void reserve(Slot& slot, int64_t bytes);
  void borrow(Slot& slot, void* memory) const;
  /// The device, with all the work so far in its queue.
  Device& submitted();
  Transfer transfer() { return {submitted(), model_->threads(), resident_.copier()}; }
  /// Whether work on these slots is worth holding back for a graph.
  bool can_record(std::span<const int> slots) const;

  /// Replays `list` and those that follow it, up to the instruction `stop`. Gives the last.
  Planner::List replay(int function, Planner::List list, uint32_t stop);
  void execute(const command::Reserve& command);
  void execute(const command::Copy& copy);
  void execute(const command::Swap& swap) { std::swap(slots_[swap.first], slots_[swap.second]); }
  void execute(const command::MarkDirty& /*mark*/) { state_is_dirty_ = true; }
  void execute(const command::Launch& launch);
  void execute(const command::Call& call);
  /// Holds a launch on `buffers_` back.
  void record(const command::Launch& launch);
  /// Polls between the slices of a long launch.
  void launch_in_slices(KernelCall& call, int64_t work);
  void poll() const {
    if (interrupt_) interrupt_();
  }
  void take_result(const stored::Call& call, const stored::Port& port, const TensorView& result,
                   bool is_staged);
  OutputTensor take_output(const stored::Port& port, Ints shape, bool to_host);
  /// Finds the numbers that the list awaits.
  void read(const CommandList& list);
  /// What a port holds now.
  TensorView view_of(const stored::Port& port, Ints shape);
  void set_object(const stored::Port& port, ObjectRef object);
  /// Adds that the state needs a reset, if it does.
  std::string with_advice(const std::string& text) const;
  [[noreturn]] void fail(const CommandList& list) const;

  std::shared_ptr<const Model> model_;
  const Resident& resident_;
  Device* device_;
  std::vector<Slot> slots_;
  Planner planner_;
  Ints awaited_;                    ///< What the list that has just been replayed waits for.
  std::vector<ObjectRef> objects_;  ///< Those that the running call has met.
  /// The slots for which the running call has memory of the caller's, to make outputs in.
  std::vector<std::pair<int, void*>> lent_;
  /// The caller's memory on the host for each output that a GPU has still to hand over, or else
  /// null.
  std::vector<Download> early_outputs_;
  Recorder recorder_;
  int64_t calls_ = 0;
  bool state_is_dirty_ = false;
  RandomStream random_, random_in_call_;
  std::optional<ActiveCaller>
      caller_;  ///< From a call's first launch on several threads to its end.
  Observer observer_;
  Launcher launcher_;
  Interrupt interrupt_;

  // Reused by each launch.
  std::vector<void*> buffers_;
  Allocation scratch_;
};

}  // namespace flambeau
