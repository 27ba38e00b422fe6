#include "runtime/vm/session.h"

#include <chrono>
#include <utility>

#include "base/error.h"
#include "runtime/inputs.h"
#include "runtime/transfer.h"

namespace flambeau {

namespace {

Ints values_at_end(const CommandList& list, const flatbuffers::Vector<int>& registers) {
  return mapped(registers, [&](int position) { return list.registers[position]; });
}

}  // namespace

Session::Session(std::shared_ptr<const Model> model)
    : model_(std::move(model)),
      resident_(model_->resident()),
      device_(&resident_.device()),
      planner_(*model_) {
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
  random_.draws = 0;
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
  const uint32_t end = called.code()->size();
  const Planner::List last = replay(function, planner_.first(function, inputs, end), end);
  commit(called, inputs);
  const bool to_host = !device_->is_host() && std::ranges::none_of(inputs, &TensorView::on_device);
  return mapped(*called.outputs(), [&](const stored::Port* port) {
    return take_output(*port, values_at_end(*last, *port->sizes()), to_host);
  });
}

void Session::run_into(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                       int function) {
  const stored::Function& called = model_->function(function);
  const std::unique_ptr<Session, EndCall> at_end(this);
  check_outputs(called, inputs, outputs, device_->backend());
  begin(called, inputs);
  const uint32_t end = called.code()->size();
  const uint32_t sized = called.outputs_sized_at() < 0 ? end : called.outputs_sized_at();
  const Planner::List start = replay(function, planner_.first(function, inputs, sized), sized);
  const auto& ports = *called.outputs();
  for (size_t i = 0; i < ports.size(); ++i) {
    const Ints shape = values_at_end(*start, *ports[i]->sizes());
    if (shape == outputs[i].shape) continue;
    state_is_dirty_ |= called.outputs_sized_at() < 0 && model_->has_state();
    throw InputError(with_advice(cat("output '", ports[i]->name()->str(), "': expected the shape [",
                                     join(shape), "], got [", join(outputs[i].shape), "]")));
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i]->made_in() >= 0 && can_borrow(outputs[i], *device_)) {
      lent_.emplace_back(ports[i]->made_in(), outputs[i].data);
    }
  }
  replay(function, planner_.after(function, *start, {}, end), end);
  commit(called, inputs);
  for (size_t i = 0; i < ports.size(); ++i) {
    void* data = slots_[ports[i]->slot()].data;
    if (data != outputs[i].data) copy_out(outputs[i], *device_, data, model_->threads());
  }
}

void Session::begin(const stored::Function& function, std::span<const TensorView> inputs) {
  require_whole_state();
  check_inputs(function, inputs, device_->backend());
  random_in_call_ = random_;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const stored::Port& port = *function.inputs()->Get(i);
    if (const auto* order = port.order()) {
      bind(port, inputs[i].permuted({order->begin(), order->end()}));
    } else {
      bind(port, inputs[i]);
    }
  }
}

void Session::commit(const stored::Function& function, std::span<const TensorView> inputs) {
  state_is_dirty_ = false;
  random_ = random_in_call_;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const stored::Port& port = *function.inputs()->Get(i);
    void* data = slots_[port.slot()].data;
    if (port.written() && data != inputs[i].data) {
      copy_out(inputs[i], *device_, data, model_->threads());
    }
  }
}

OutputTensor Session::take_output(const stored::Port& port, Ints shape, bool to_host) {
  TensorView view = view_of(port, std::move(shape));
  return {to_host ? download(*device_, view.data, view.bytes())
                  : std::exchange(slots_[port.slot()], {}).own,
          view.dtype, std::move(view.shape), std::move(view.object)};
}

int64_t Session::read(int slot) const {
  int64_t number = 0;
  device_->download(&number, slots_[slot].data, sizeof number);
  return number;
}

TensorView Session::view_of(const stored::Port& port, Ints shape) const {
  const Slot& slot = slots_[port.slot()];
  TensorView view{slot.data, static_cast<DType>(port.dtype()), std::move(shape)};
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
  Slot& slot = slots_[port.slot()];
  if (can_borrow(input, *device_)) {
    slot.data = input.data;
  } else {
    slot.reserve(input.bytes(), *device_);
    copy_in(input, *device_, slot.data, model_->threads());
  }
}

Planner::List Session::replay(int function, Planner::List list, uint32_t stop) {
  using enum CommandList::Exit;
  while (true) {
    awaited_.clear();
    for (const Command& command : list->commands) {
      std::visit([this](const auto& each) { execute(each); }, command);
    }
    if (list->exit == Stop) return list;
    if (list->exit == Failed) fail(*list);
    if (list->exit == Read) awaited_.push_back(read(list->slot));
    poll();
    list = planner_.after(function, *list, awaited_, stop);
  }
}

void Session::execute(const command::Reserve& reserve) {
  const auto lent = std::ranges::find(lent_, reserve.slot, &std::pair<int, void*>::first);
  if (lent == lent_.end()) return slots_[reserve.slot].reserve(reserve.bytes, *device_);
  slots_[reserve.slot].data = lent->second;
}

void Session::execute(const command::Copy& copy) {
  device_->copy(slots_[copy.to].data, 0, slots_[copy.from].data, 0, copy.bytes);
}

void Session::execute(const command::Launch& launch) {
  buffers_.clear();
  for (const int slot : launch.slots) buffers_.push_back(slots_[slot].data);
  scratch_.reserve(launch.all_scratch_bytes, *device_);
  KernelCall call = launch.call;
  call.buffers = buffers_;
  call.scalars = launch.scalars;
  call.scratch = scratch_.data();
  if (launcher_) return launcher_(*launch.site, call);
  if (call.workers > 1 && device_->is_host() && !caller_) caller_.emplace();
  if (!observer_) return launch_in_slices(call, launch.work);
  using Clock = std::chrono::steady_clock;
  device_->synchronise();
  const Clock::time_point start = Clock::now();
  device_->launch(call);
  device_->synchronise();
  observer_({launch.site, &call, start, std::chrono::duration<double>(Clock::now() - start).count(),
             launch.operations, launch.bytes});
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

void Session::execute(const command::Call& call) {
  const stored::Call& site = *call.site;
  const Callee& callee = resident_.callee(site);
  const bool is_staged = !device_->is_host() && !callee.takes_device_memory;
  std::vector<Allocation> copies;
  const auto operand = [&](const stored::Port& port, const Ints& shape) {
    TensorView view = view_of(port, shape);
    if (is_staged && port.object() == nullptr) {
      view.data = copies.emplace_back(download(*device_, view.data, view.bytes())).data();
    }
    return view;
  };
  CallFrame frame{{},       {},       call.numbers,      site.text()->string_view(),
                  *device_, scratch_, model_->threads(), random_in_call_};
  for (const stored::Port* port : *site.inputs()) {
    frame.inputs.push_back(operand(*port, call.input_shapes[frame.inputs.size()]));
  }
  for (const stored::Port* port : *site.outputs()) {
    const bool has_memory = !site.lends() && port->object() == nullptr;
    frame.outputs.push_back(has_memory ? operand(*port, call.output_shapes[frame.outputs.size()])
                                       : TensorView{.dtype = static_cast<DType>(port->dtype())});
  }
  callee.function(frame);
  for (size_t i = 0; i < frame.outputs.size(); ++i) {
    take_result(site, *site.outputs()->Get(i), frame.outputs[i], is_staged);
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
    awaited_.push_back(result.shape.at(axis));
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

void Session::fail(const CommandList& list) const {
  const stored::Message& message = *list.message;
  const std::string text =
      with_advice(fill_in(message.text()->str(), values_at_end(list, *message.registers())));
  if (message.subject() == stored::Subject::Data) throw DataError(text);
  throw InputError(text);
}

}  // namespace flambeau
