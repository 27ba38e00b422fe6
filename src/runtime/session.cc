#include "runtime/session.h"

#include <chrono>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/math_library.h"
#include "runtime/inputs.h"
#include "runtime/thread_pool.h"

namespace flambeau {
namespace {

using stored::Opcode;

/// Below this many operations, waking another thread costs more than it saves.
constexpr int64_t kLeastParallelWork = 24'000;

const MathCall* math_table() {
  static const std::vector<MathCall> table =
      mapped(math_library(), [](const MathFunction& f) { return f.call; });
  return table.data();
}

int64_t calculate(Opcode opcode, int64_t x, int64_t y) {
  int64_t result = 0;
  switch (opcode) {
    case Opcode::Add:
      if (!__builtin_add_overflow(x, y, &result)) return result;
      break;
    case Opcode::Multiply:
      if (!__builtin_mul_overflow(x, y, &result)) return result;
      break;
    case Opcode::Divide: return floor_div(x, y);
    case Opcode::Remainder: return floor_mod(x, y);
    case Opcode::Minimum: return std::min(x, y);
    case Opcode::Maximum: return std::max(x, y);
    case Opcode::Less: return x < y ? 1 : 0;
    case Opcode::Equal: return x == y ? 1 : 0;
    default:
      throw FormatError("the model has an instruction that this release lacks; upgrade Flambeau");
  }
  throw InputError("a size that follows from these inputs does not fit in 64 bits");
}

struct Work {
  KernelFunction kernel;
  KernelArguments arguments;
  int64_t scratch_bytes;

  static void run(const void* context, int thread, int64_t begin, int64_t end) {
    const auto& work = *static_cast<const Work*>(context);
    KernelArguments arguments = work.arguments;
    arguments.scratch = static_cast<char*>(arguments.scratch) + thread * work.scratch_bytes;
    work.kernel(&arguments, begin, end);
  }
};

}  // namespace

Session::Session(std::shared_ptr<const Model> model) : model_(std::move(model)) {
  const stored::Artifact& header = model_->header();
  size_t count = header.weights()->size() + header.states()->size();
  for (const stored::Function* function : *model_->variant().functions()) {
    count = std::max<size_t>(count, function->slot_count());
  }
  slots_.resize(count);
  for (int i = 0; std::cmp_less(i, header.weights()->size()); ++i) {
    slots_[i].data = const_cast<char*>(model_->weight(i).data());  // Kernels only read it.
  }
  reset();
}

void Session::reset() {
  size_t next = model_->header().weights()->size();
  for (const int weight : *model_->header().states()) {
    const std::string_view first = model_->weight(weight);
    Slot& slot = slots_[next++];
    slot.reserve(std::ssize(first));
    std::memcpy(slot.data, first.data(), first.size());
  }
  state_is_torn_ = false;
}

std::vector<OutputTensor> Session::run(std::span<const TensorView> inputs, int function) {
  if (state_is_torn_) {
    throw InputError(
        "an earlier call failed after it began to update the state; call reset() first");
  }
  const stored::Function& called = model_->function(function);
  check_inputs(called, inputs);
  const std::unique_ptr<Session, void (*)(Session*)> at_end(
      this, [](Session* self) { self->objects_.clear(); });
  registers_.assign(called.registers()->data(),
                    called.registers()->data() + called.registers()->size());
  for (size_t i = 0; i < inputs.size(); ++i) bind(*called.inputs()->Get(i), inputs[i]);
  execute(called);
  state_is_torn_ = false;

  for (size_t i = 0; i < inputs.size(); ++i) {
    const stored::Port& port = *called.inputs()->Get(i);
    const void* data = slots_[port.slot()].data;
    if (port.written() && data != inputs[i].data) inputs[i].copy_from(data);
  }
  return mapped(*called.outputs(), [&](const stored::Port* port) {
    TensorView view = view_of(*port);
    return OutputTensor{std::exchange(slots_[port->slot()], {}).own, view.dtype,
                        std::move(view.shape), std::move(view.object)};
  });
}

TensorView Session::view_of(const stored::Port& port) const {
  TensorView view{slots_[port.slot()].data, static_cast<DType>(port.dtype()),
                  mapped(*port.sizes(), [&](int r) { return registers_[r]; })};
  if (port.object() != nullptr) view.object = objects_.at(*static_cast<const int64_t*>(view.data));
  return view;
}

void Session::set_object(const stored::Port& port, ObjectRef object) {
  Slot& slot = slots_[port.slot()];
  slot.reserve(sizeof(int64_t));
  *static_cast<int64_t*>(slot.data) = std::ssize(objects_);
  objects_.push_back(std::move(object));
}

void Session::bind(const stored::Port& port, const TensorView& input) {
  if (port.object() != nullptr) return set_object(port, input.object);
  for (size_t axis = 0; axis < input.shape.size(); ++axis) {
    registers_[port.sizes()->Get(axis)] = input.shape[axis];
    if (port.strides()->size() != 0) registers_[port.strides()->Get(axis)] = input.stride(axis);
  }
  Slot& slot = slots_[port.slot()];
  const bool aligned = reinterpret_cast<uintptr_t>(input.data) % size_of(input.dtype) == 0;
  if (input.is_row_major() && aligned && input.count() != 0) {
    slot.data = input.data;
  } else {
    slot.reserve(input.count() * size_of(input.dtype));
    input.copy_to(slot.data);
  }
}

void Session::execute(const stored::Function& function) {
  Ints& r = registers_;
  const auto& code = *function.code();
  for (size_t next = 0; next < code.size();) {
    const stored::Instruction& instruction = *code.Get(next++);
    const int a = instruction.a(), b = instruction.b(), c = instruction.c();
    switch (instruction.opcode()) {
      case Opcode::Move: r[a] = r[b]; break;
      case Opcode::Read: std::memcpy(&r[a], slots_[b].data, sizeof(int64_t)); break;
      case Opcode::Check:
        if (r[a] == 0) fail(*function.messages()->Get(b));
        break;
      case Opcode::Reserve: slots_[a].reserve(r[b]); break;
      case Opcode::Copy:
        std::memcpy(slots_[a].data, slots_[b].data, std::max<int64_t>(r[c], 0));
        break;
      case Opcode::Swap: std::swap(slots_[a], slots_[b]); break;
      case Opcode::Launch: launch(*function.launches()->Get(a)); break;
      case Opcode::Call: call(*function.calls()->Get(a)); break;
      case Opcode::JumpUnless:
        if (r[a] == 0) next = b;
        break;
      case Opcode::Touch: state_is_torn_ = true; break;
      default: r[a] = calculate(instruction.opcode(), r[b], r[c]);
    }
  }
}

void Session::launch(const stored::Launch& launch) {
  const int64_t tasks = registers_[launch.tasks()],
                scratch_bytes = registers_[launch.scratch_bytes()];
  if (tasks <= 0) return;
  buffers_.clear();
  for (const int slot : *launch.slots()) buffers_.push_back(slots_[slot].data);
  scalars_.clear();
  for (const int r : *launch.scalars()) scalars_.push_back(registers_[r]);
  const bool is_small = registers_[launch.work()] < kLeastParallelWork;
  const int threads = is_small ? 1 : static_cast<int>(std::min<int64_t>(model_->threads(), tasks));
  scratch_.reserve(calculate(Opcode::Multiply, scratch_bytes, threads));

  const Work work{model_->kernel(launch.kernel()),
                  {buffers_.data(), scalars_.data(), scratch_.data(), math_table()},
                  scratch_bytes};
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = observer_ ? Clock::now() : Clock::time_point();
  if (threads == 1) {
    Work::run(&work, 0, 0, tasks);
  } else {
    run_in_parallel({Work::run, &work, tasks, threads});
  }
  if (!observer_) return;
  observer_({&launch, &work.arguments, start,
             std::chrono::duration<double>(Clock::now() - start).count(),
             registers_[launch.operations()], registers_[launch.bytes()]});
}

void Session::call(const stored::Call& call) {
  CallFrame frame{
      mapped(*call.inputs(), [&](const stored::Port* port) { return view_of(*port); }),
      mapped(*call.outputs(),
             [&](const stored::Port* port) {
               return call.lends() || port->object() != nullptr ? TensorView() : view_of(*port);
             }),
      mapped(*call.numbers(), [&](int r) { return registers_[r]; }), call.text()->string_view()};
  model_->callee(call)(frame);
  for (size_t i = 0; i < frame.outputs.size(); ++i) {
    const stored::Port& port = *call.outputs()->Get(i);
    const TensorView& result = frame.outputs[i];
    if (port.object() != nullptr) {
      if (result.object.type() != port.object()->string_view()) {
        throw InputError(cat(call.function()->str(), " should give ", describe(port), ", but gave ",
                             result.object.type()));
      }
      result.object.set_home(model_);
      set_object(port, result.object);
    } else if (call.lends()) {
      slots_[port.slot()].data = result.data;
      for (size_t axis = 0; axis < port.sizes()->size(); ++axis) {
        registers_[port.sizes()->Get(axis)] = result.shape.at(axis);
      }
    }
  }
}

void Session::fail(const stored::Message& message) const {
  const std::string text = fill_in(
      message.text()->str(), mapped(*message.registers(), [&](int r) { return registers_[r]; }));
  throw InputError(state_is_torn_
                       ? text + "\nThe state was partly updated: call reset() before the next call."
                       : text);
}

}  // namespace flambeau
