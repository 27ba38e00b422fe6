// The first half of the VM. It runs the bytecode's arithmetic, checks and jumps, and records the
// remaining work as a list of commands in which every size is known. A session caches the lists, so
// a call with shapes that it has seen before only replays them.
#pragma once

#include <map>
#include <variant>

#include "runtime/model.h"

namespace flambeau {

namespace command {

/// In these commands, each `int` is the index of a slot.
struct Reserve {
  int slot;
  int64_t bytes;
};
struct Copy {
  int to, from;
  int64_t bytes;
};
struct Swap {
  int first, second;
};
struct MarkDirty {};
struct Launch {
  const stored::Launch* site;
  std::vector<int> slots;
  Ints scalars;
  KernelCall call;  ///< Its buffers, scalars and scratch are filled in when it runs.
  int64_t all_scratch_bytes, work, operations, bytes;
};
struct Call {
  const stored::Call* site;
  std::vector<Ints> input_shapes, output_shapes;
  Ints numbers;
};

}  // namespace command

using Command = std::variant<command::Reserve, command::Copy, command::Swap, command::MarkDirty,
                             command::Launch, command::Call>;

/// A list ends where the planner needs a value that is known only once the commands have run.
struct CommandList {
  enum class Exit : uint8_t {
    Stop,    ///< The planner reached the instruction `stop`.
    Full,    ///< The list reached its maximum length.
    Read,    ///< The next list depends on the value in each of `slots`.
    Borrow,  ///< The next list depends on the result sizes of the last command, a call.
    Failed,  ///< A check failed, with `message`.
  };

  std::vector<Command> commands;
  Exit exit = Exit::Stop;
  std::vector<int> slots;
  /// If only checks and commits follow the read, the slots that already hold the outputs. A GPU can
  /// then download the outputs in the same synchronisation.
  std::vector<int> finished_outputs;
  const stored::Message* message = nullptr;

  // The state of the bytecode at the end.
  Ints registers;
  uint32_t next = 0;
  std::vector<int> awaited;  ///< The registers that receive those values or sizes.
  int64_t id = 0;

  Ints values_of(const flatbuffers::Vector<int>& positions) const {
    return mapped(positions, [&](int position) { return registers[position]; });
  }
};

class Planner {
 public:
  using List = std::shared_ptr<const CommandList>;

  explicit Planner(const Model& model) : model_(model) {}

  /// The first list of a call, which goes no further than the instruction `stop`.
  List first(int function, std::span<const TensorView> inputs, uint32_t stop);
  /// The list that follows another, given the values that it awaits.
  List after(int function, const CommandList& list, const Ints& values, uint32_t stop);

  void forget() {
    lists_.clear();
    kept_bytes_ = 0;
  }

 private:
  /// Continues planning from the state in `list`, and caches the result under `key_`.
  List add(const stored::Function& function, CommandList list, uint32_t stop);

  const Model& model_;
  /// Keyed by the function or the previous list, then `stop`, then the sizes or values.
  std::map<Ints, List> lists_;
  Ints key_;
  int64_t last_id_ = 0;
  int64_t kept_bytes_ = 0;
};

}  // namespace flambeau
