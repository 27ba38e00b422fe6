// A caller's working memory and state, and the second half of the VM, which replays the planner's
// command lists. session.cc begins and ends a call, and replay.cc executes its commands.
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
  /// If any input is on a GPU, the outputs stay there too, and are ready in stream order.
  std::vector<OutputTensor> run(std::span<const TensorView> inputs, int function = 0);
  /// As `run`, for tensors only. The results go to the caller's tensors, which may have any
  /// strides.
  void run_into(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                int function = 0);
  /// The shapes that a call would give. It reads no input's data. Throws an UnsupportedError if one
  /// is known only when the model runs.
  std::vector<Ints> output_shapes(std::span<const TensorView> inputs, int function = 0);
  /// Frees the working memory and the plans, and keeps the state.
  void trim();
  /// Restores the initial state, and restarts the random numbers from the seed.
  void reset();
  /// A call that fails does not advance the stream.
  const RandomStream& random() const { return random_; }
  void set_random(const RandomStream& random) { random_ = random; }
  /// The bytes of each tensor of the state.
  std::vector<std::string> state() const;
  void set_state(const std::vector<std::string>& state);
  /// Puts the work of later calls on a CUDA stream. Other devices ignore it.
  void set_stream(void* stream);

  const Model& model() const { return *model_; }
  /// Appends the advice to call reset(), if the state needs it.
  std::string with_advice(const std::string& text) const;

  /// Called after each launch, with its timing.
  using Observer = std::function<void(const LaunchRecord&)>;
  void observe(Observer observer) { observer_ = std::move(observer); }

  /// Runs each launch instead of the device.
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
    int64_t object = -1;  ///< The object's handle, if the VM put it here. Saves a download.
    /// The caller's host copy of a read-only input that was uploaded. Also saves a download.
    void* on_host = nullptr;
    /// The last call in which its address changed. It is then likely to change in the next call
    /// too.
    int64_t moved_in = 0;
  };

  /// Releases what a call holds, however the call ends.
  struct EndCall {
    void operator()(Session* session) const {
      session->objects_.clear();
      session->lent_.clear();
      session->early_outputs_.clear();
      session->recorder_.discard();
      session->caller_.reset();
    }
  };

  /// Switches to the queue `next`, whose later work waits for all the work so far.
  void move_to(Device& next);
  void require_whole_state() const;
  /// Checks the inputs, and binds them to their slots.
  void begin(const stored::Function& function, std::span<const TensorView> inputs);
  /// Ends a call that has succeeded, and updates the written inputs that had to be copied.
  void commit(const stored::Function& function, std::span<const TensorView> inputs);
  void bind(const stored::Port& port, const TensorView& input);
  void reserve(Slot& slot, int64_t bytes);
  void borrow(Slot& slot, void* memory) const;
  /// Submits the work that the recorder has deferred, and returns the device.
  Device& submitted();
  Transfer transfer() { return {submitted(), model_->threads(), resident_.copier()}; }
  /// Whether work on these slots is worth deferring for a CUDA graph.
  bool can_record(std::span<const int> slots) const;

  /// Replays `list` and its successors, up to the instruction `stop`. Returns the last list.
  Planner::List replay(int function, Planner::List list, uint32_t stop);
  void execute(const command::Reserve& command);
  void execute(const command::Copy& copy);
  void execute(const command::Swap& swap) { std::swap(slots_[swap.first], slots_[swap.second]); }
  void execute(const command::MarkDirty& /*mark*/) { state_is_dirty_ = true; }
  void execute(const command::Launch& launch);
  void execute(const command::Call& call);
  /// Defers a launch on `buffers_`, by adding it to the recorder.
  void record(const command::Launch& launch);
  /// Splits a long launch into slices, and polls for an interrupt between them.
  void launch_in_slices(KernelCall& call, int64_t work);
  void poll() const {
    if (interrupt_) interrupt_();
  }
  void take_result(const stored::Call& call, const stored::Port& port, const TensorView& result,
                   bool is_staged);
  OutputTensor take_output(const stored::Port& port, Ints shape, bool to_host);
  /// Reads the values that the list awaits into `awaited_`.
  void read(const CommandList& list);
  /// What a port holds now.
  TensorView view_of(const stored::Port& port, Ints shape);
  void set_object(const stored::Port& port, ObjectRef object);
  [[noreturn]] void fail(const CommandList& list) const;

  std::shared_ptr<const Model> model_;
  const Resident& resident_;
  Device* device_;
  std::vector<Slot> slots_;
  Planner planner_;
  Ints awaited_;                    ///< The values that select the next list.
  std::vector<ObjectRef> objects_;  ///< The running call's objects, indexed by handle.
  /// Output slots that use the caller's memory in the running call, each with that memory.
  std::vector<std::pair<int, void*>> lent_;
  /// For each output, the download into the caller's host memory that `read` may do early. Its `to`
  /// is null if that is not possible.
  std::vector<Download> early_outputs_;
  Recorder recorder_;
  int64_t calls_ = 0;
  bool state_is_dirty_ = false;
  RandomStream random_, random_in_call_;
  /// Set from a call's first multi-threaded launch until the call ends.
  std::optional<ActiveCaller> caller_;
  Observer observer_;
  Launcher launcher_;
  Interrupt interrupt_;

  // Reused by each launch.
  std::vector<void*> buffers_;
  Allocation scratch_;
};

}  // namespace flambeau
