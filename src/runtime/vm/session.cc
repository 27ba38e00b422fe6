#include "runtime/vm/session.h"

#include <chrono>
#include <utility>

#include "base/error.h"
#include "runtime/inputs.h"
#include "runtime/transfer.h"
#include "runtime/vm/bytecode.h"

namespace flambeau {

using stored::Opcode;

Session::Session(std::shared_ptr<const Model> model)
    : model_(std::move(model)), resident_(model_->resident()), device_(&resident_.device()) {
  const stored::Artifact& header = model_->header();
  size_t count = header.weights()->size() + header.states()->size();
  for (const stored::Function* function : *model_->variant().functions()) {
    count = std::max<size_t>(count, function->slot_count());
  }
  slots_.resize(count);
  for (size_t i = 0; i < header.weights()->size(); ++i) slots_[i].data = resident_.weight(i);
  reset();
}

void Session::reset() {
  const stored::Artifact& header = model_->header();
  size_t next = header.weights()->size();
  for (const int weight : *header.states()) {
    const auto bytes = static_cast<int64_t>(header.weights()->Get(weight)->size());
    Slot& slot = slots_[next++];
    slot.reserve(bytes, *device_);
    device_->copy(slot.data, 0, resident_.weight(weight), 0, bytes);
  }
  state_is_dirty_ = false;
}

void Session::set_stream(void* stream) {
  Device& next = device_->on_stream(stream);
  if (&next == device_) return;
  device_->synchronise();
  device_ = &next;
  for (Slot& slot : slots_) {
    if (slot.own.data() != nullptr) slot.own.reserve(0, next);  // To be freed in the new order.
  }
  scratch_.reserve(0, next);
}

std::vector<std::string> Session::state() const {
  require_whole_state();
  const stored::Artifact& header = model_->header();
  size_t next = header.weights()->size();
  return mapped(*header.states(), [&](int weight) {
    std::string bytes(header.weights()->Get(weight)->size(), '\0');
    device_->download(bytes.data(), slots_[next++].data, std::ssize(bytes));
    return bytes;
  });
}

void Session::set_state(const std::vector<std::string>& state) {
  const stored::Artifact& header = model_->header();
  const auto size = [&](int weight) { return header.weights()->Get(weight)->size(); };
  if (!std::ranges::equal(state, *header.states(), {}, &std::string::size, size)) {
    throw InputError("that is the state of another model");
  }
  reset();
  size_t next = header.weights()->size();
  for (const std::string& bytes : state) {
    device_->upload(slots_[next++].data, bytes.data(), std::ssize(bytes));
  }
}

void Session::require_whole_state() const {
  if (!state_is_dirty_) return;
  throw InputError("an earlier call failed after it began to update the state; call reset() first");
}

std::vector<OutputTensor> Session::run(std::span<const TensorView> inputs, int function) {
  const stored::Function& called = model_->function(function);
  const std::unique_ptr<Session, EndCall> at_end(this);
  begin(called, inputs);
  execute(called, 0, called.code()->size());
  commit(called, inputs);
  const bool to_host = !device_->is_host() && std::ranges::none_of(inputs, &TensorView::on_device);
  return mapped(*called.outputs(),
                [&](const stored::Port* port) { return take_output(*port, to_host); });
}

void Session::run_into(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                       int function) {
  const stored::Function& called = model_->function(function);
  const std::unique_ptr<Session, EndCall> at_end(this);
  check_outputs(called, inputs, outputs, device_->backend());
  begin(called, inputs);
  const size_t end = called.code()->size();
  const size_t sized = called.outputs_sized_at() < 0 ? end : called.outputs_sized_at();
  execute(called, 0, sized);
  const auto& ports = *called.outputs();
  for (size_t i = 0; i < ports.size(); ++i) {
    const Ints shape = shape_of(*ports[i]);
    if (shape == outputs[i].shape) continue;
    state_is_dirty_ |= called.outputs_sized_at() < 0 && model_->has_state();
    throw InputError(with_advice(cat("output '", ports[i]->name()->str(), "': expected the shape [",
                                     join(shape), "], got [", join(outputs[i].shape), "]")));
  }
  execute(called, sized, end);
  commit(called, inputs);
  for (size_t i = 0; i < ports.size(); ++i) {
    copy_out(outputs[i], *device_, slots_[ports[i]->slot()].data);
  }
}

void Session::begin(const stored::Function& function, std::span<const TensorView> inputs) {
  require_whole_state();
  check_inputs(function, inputs, device_->backend());
  registers_.assign(function.registers()->data(),
                    function.registers()->data() + function.registers()->size());
  for (size_t i = 0; i < inputs.size(); ++i) bind(*function.inputs()->Get(i), inputs[i]);
}

void Session::commit(const stored::Function& function, std::span<const TensorView> inputs) {
  state_is_dirty_ = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const stored::Port& port = *function.inputs()->Get(i);
    const void* data = slots_[port.slot()].data;
    if (port.written() && data != inputs[i].data) copy_out(inputs[i], *device_, data);
  }
}

OutputTensor Session::take_output(const stored::Port& port, bool to_host) {
  TensorView view = view_of(port);
  return {to_host ? download(*device_, view.data, view.bytes())
                  : std::exchange(slots_[port.slot()], {}).own,
          view.dtype, std::move(view.shape), std::move(view.object)};
}

int64_t Session::read(int slot) const {
  int64_t number = 0;
  device_->download(&number, slots_[slot].data, sizeof number);
  return number;
}

Ints Session::shape_of(const stored::Port& port) const {
  return mapped(*port.sizes(), [&](int r) { return registers_[r]; });
}

TensorView Session::view_of(const stored::Port& port) const {
  const Slot& slot = slots_[port.slot()];
  TensorView view{slot.data, static_cast<DType>(port.dtype()), shape_of(port)};
  if (port.object() != nullptr) {
    view.object = objects_.at(slot.object >= 0 ? slot.object : read(port.slot()));
  }
  return view;
}

void Session::set_object(const stored::Port& port, ObjectRef object) {
  Slot& slot = slots_[port.slot()];
  slot.reserve(sizeof slot.object, *device_);
  slot.object = std::ssize(objects_);
  device_->upload(slot.data, &slot.object, sizeof slot.object);
  objects_.push_back(std::move(object));
}

void Session::bind(const stored::Port& port, const TensorView& input) {
  if (port.object() != nullptr) return set_object(port, input.object);
  for (size_t axis = 0; axis < input.shape.size(); ++axis) {
    registers_[port.sizes()->Get(axis)] = input.shape[axis];
    if (port.strides()->size() != 0) registers_[port.strides()->Get(axis)] = input.stride(axis);
  }
  Slot& slot = slots_[port.slot()];
  if (can_borrow(input, *device_)) {
    slot.data = input.data;
  } else {
    slot.reserve(input.bytes(), *device_);
    copy_in(input, *device_, slot.data);
  }
}

void Session::execute(const stored::Function& function, size_t next, size_t end) {
  Ints& r = registers_;
  const auto& code = *function.code();
  while (next < end) {
    const stored::Instruction& instruction = *code.Get(next++);
    const int a = instruction.a(), b = instruction.b(), c = instruction.c();
    switch (instruction.opcode()) {
      case Opcode::Move: r[a] = r[b]; break;
      case Opcode::Read: r[a] = read(b); break;
      case Opcode::Check:
        if (r[a] == 0) fail(*function.messages()->Get(b));
        break;
      case Opcode::Reserve: slots_[a].reserve(r[b], *device_); break;
      case Opcode::Copy: device_->copy(slots_[a].data, 0, slots_[b].data, 0, r[c]); break;
      case Opcode::Swap: std::swap(slots_[a], slots_[b]); break;
      case Opcode::Launch: launch(*function.launches()->Get(a)); break;
      case Opcode::Call: call(*function.calls()->Get(a)); break;
      case Opcode::JumpUnless:
        if (r[a] == 0) next = b;
        poll();
        break;
      case Opcode::MarkDirty: state_is_dirty_ = true; break;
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
  const int64_t workers = std::min(tasks, workers_for(!device_->is_host(), model_->threads(),
                                                      registers_[launch.work()], scratch_bytes));
  if (workers > 1 && device_->is_host() && !caller_) caller_.emplace();
  scratch_.reserve(calculate(Opcode::Multiply, scratch_bytes, workers), *device_);
  KernelCall call{resident_.kernel(launch.kernel()),
                  buffers_,
                  scalars_,
                  tasks,
                  workers,
                  scratch_.data(),
                  scratch_bytes,
                  launch.threads()};
  if (!observer_) return launch_in_slices(call, registers_[launch.work()]);
  using Clock = std::chrono::steady_clock;
  device_->synchronise();
  const Clock::time_point start = Clock::now();
  device_->launch(call);
  device_->synchronise();
  observer_({&launch, &call, start, std::chrono::duration<double>(Clock::now() - start).count(),
             registers_[launch.operations()], registers_[launch.bytes()]});
}

void Session::launch_in_slices(KernelCall& call, int64_t work) {
  constexpr int64_t kWorkInSlice = int64_t{1} << 31;  // About a tenth of a second of a matmul.
  constexpr int64_t kTasksForWorker = 16;  // With fewer, waiting for the last would show.
  const int64_t all = call.tasks;
  const int64_t slices = interrupt_ && device_->is_host() ? work / kWorkInSlice + 1 : 1;
  const int64_t step = std::max((all + slices - 1) / slices, kTasksForWorker * call.workers);
  for (; call.first_task < all; call.first_task += step) {
    poll();
    call.tasks = std::min(step, all - call.first_task);
    device_->launch(call);
  }
}

void Session::call(const stored::Call& call) {
  const Callee& callee = resident_.callee(call);
  const bool is_staged = !device_->is_host() && !callee.takes_device_memory;
  std::vector<Allocation> copies;
  const auto operand = [&](const stored::Port* port) {
    TensorView view = view_of(*port);
    if (is_staged && port->object() == nullptr) {
      view.data = copies.emplace_back(download(*device_, view.data, view.bytes())).data();
    }
    return view;
  };
  const auto result = [&](const stored::Port* port) {
    const bool has_memory = !call.lends() && port->object() == nullptr;
    return has_memory ? operand(port) : TensorView{.dtype = static_cast<DType>(port->dtype())};
  };
  CallFrame frame{mapped(*call.inputs(), operand),
                  mapped(*call.outputs(), result),
                  mapped(*call.numbers(), [&](int r) { return registers_[r]; }),
                  call.text()->string_view(),
                  *device_,
                  scratch_};
  callee.function(frame);
  for (size_t i = 0; i < frame.outputs.size(); ++i) {
    take_result(call, *call.outputs()->Get(i), frame.outputs[i], is_staged);
  }
}

void Session::take_result(const stored::Call& call, const stored::Port& port,
                          const TensorView& result, bool is_staged) {
  if (port.object() != nullptr) {
    if (result.object.type() != port.object()->string_view()) {
      throw InputError(cat(call.function()->str(), " should give ", describe(port), ", but gave ",
                           result.object.type()));
    }
    result.object.set_home(model_);
    return set_object(port, result.object);
  }
  for (size_t axis = 0; call.lends() && axis < port.sizes()->size(); ++axis) {
    registers_[port.sizes()->Get(axis)] = result.shape.at(axis);
  }
  Slot& slot = slots_[port.slot()];
  if (is_staged) {
    slot.reserve(result.bytes(), *device_);
    device_->upload(slot.data, result.data, result.bytes());
  } else {
    slot.data = result.data;
  }
}

std::string Session::with_advice(const std::string& text) const {
  return state_is_dirty_
             ? text + "\nThe state was partly updated: call reset() before the next call."
             : text;
}

void Session::fail(const stored::Message& message) const {
  const std::string text = with_advice(fill_in(
      message.text()->str(), mapped(*message.registers(), [&](int r) { return registers_[r]; })));
  if (message.subject() == stored::Subject::Data) throw DataError(text);
  throw InputError(text);
}

}  // namespace flambeau
