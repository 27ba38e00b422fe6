#include "runtime/vm/session.h"

#include <utility>

#include "base/error.h"
#include "runtime/inputs.h"

namespace flambeau {
namespace {

/// An old file does not say, so its whole function must run.
uint32_t where_outputs_are_sized(const stored::Function& function) {
  return function.outputs_sized_at() < 0 ? function.code()->size() : function.outputs_sized_at();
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

// The weights are freed on the model's own queue, so that queue must wait for this session's work.
Session::~Session() {
  try {
    move_to(resident_.device());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device runs nothing.
  }
}

void Session::reset() {
  const stored::Artifact& header = model_->header();
  size_t next = header.weights()->size();
  for (const int weight : *header.states()) {
    const auto bytes = static_cast<int64_t>(header.weights()->Get(weight)->size());
    Slot& slot = slots_[next++];
    reserve(slot, bytes);
    device_->copy(slot.data, 0, resident_.weight(weight), 0, bytes);
  }
  state_is_dirty_ = false;
  random_.draws = 0;
}

void Session::set_stream(void* stream) { move_to(device_->on_stream(stream)); }

void Session::move_to(Device& next) {
  if (&next == device_) return;
  next.follow(*device_);
  device_ = &next;
  for (Slot& slot : slots_) {
    if (slot.own.data() != nullptr) slot.own.reserve(0, next);  // To free it on the new queue.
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
    return take_output(*port, last->values_of(*port->sizes()), to_host);
  });
}

void Session::run_into(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                       int function) {
  const stored::Function& called = model_->function(function);
  const std::unique_ptr<Session, EndCall> at_end(this);
  check_outputs(called, inputs, outputs, device_->backend());
  begin(called, inputs);
  const uint32_t end = called.code()->size();
  const uint32_t sized = where_outputs_are_sized(called);
  const Planner::List start = replay(function, planner_.first(function, inputs, sized), sized);
  const auto& ports = *called.outputs();
  for (size_t i = 0; i < ports.size(); ++i) {
    const Ints shape = start->values_of(*ports[i]->sizes());
    if (shape == outputs[i].shape) continue;
    state_is_dirty_ |= called.outputs_sized_at() < 0 && model_->has_state();
    throw InputError(with_advice(cat("output '", ports[i]->name()->str(), "': expected the shape [",
                                     join(shape), "], got [", join(outputs[i].shape), "]")));
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i]->made_in() >= 0 && can_borrow(outputs[i], *device_)) {
      lent_.emplace_back(ports[i]->made_in(), outputs[i].data);
    }
    if (device_->is_host()) continue;
    const bool is_plain = !outputs[i].on_device && outputs[i].is_row_major();
    early_outputs_.push_back({is_plain ? outputs[i].data : nullptr, nullptr, outputs[i].bytes()});
  }
  replay(function, planner_.after(function, *start, {}, end), end);
  commit(called, inputs);
  for (size_t i = 0; i < ports.size(); ++i) {
    void* data = slots_[ports[i]->slot()].data;
    const bool is_there = !early_outputs_.empty() && early_outputs_[i].from != nullptr;
    if (data != outputs[i].data && !is_there) transfer().copy_out(outputs[i], data);
  }
}

std::vector<Ints> Session::output_shapes(std::span<const TensorView> inputs, int function) {
  const stored::Function& called = model_->function(function);
  check_shapes(called, inputs);
  const uint32_t sized = where_outputs_are_sized(called);
  Planner::List list = planner_.first(function, inputs, sized);
  while (list->exit == CommandList::Exit::Full) list = planner_.after(function, *list, {}, sized);
  if (list->exit == CommandList::Exit::Failed) fail(*list);
  if (list->exit != CommandList::Exit::Stop) {
    throw UnsupportedError(called.outputs_sized_at() < 0
                               ? "this file is too old to give its outputs' sizes; compile it again"
                               : "the size of an output is known only when the model runs");
  }
  return mapped(*called.outputs(),
                [&](const stored::Port* port) { return list->values_of(*port->sizes()); });
}

void Session::trim() {
  const stored::Artifact& header = model_->header();
  for (Slot& slot : std::span(slots_).subspan(header.weights()->size() + header.states()->size())) {
    slot = {};
  }
  scratch_ = {};
  recorder_ = {};
  planner_.forget();
  device_->drain();
}

void Session::begin(const stored::Function& function, std::span<const TensorView> inputs) {
  require_whole_state();
  check_inputs(function, inputs, device_->backend());
  random_in_call_ = random_;
  ++calls_;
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
  submitted();
  state_is_dirty_ = false;
  random_ = random_in_call_;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const stored::Port& port = *function.inputs()->Get(i);
    void* data = slots_[port.slot()].data;
    if (port.written() && data != inputs[i].data) transfer().copy_out(inputs[i], data);
  }
}

OutputTensor Session::take_output(const stored::Port& port, Ints shape, bool to_host) {
  TensorView view = view_of(port, std::move(shape));
  return {to_host ? download(*device_, view.data, view.bytes())
                  : std::exchange(slots_[port.slot()], {}).own,
          view.dtype, std::move(view.shape), std::move(view.object)};
}

TensorView Session::view_of(const stored::Port& port, Ints shape) {
  const Slot& slot = slots_[port.slot()];
  TensorView view{slot.data, static_cast<DType>(port.dtype()), std::move(shape)};
  if (port.object() != nullptr) {
    int64_t place = slot.object;
    if (place < 0) submitted().download(&place, slot.data, sizeof place);
    view.object = objects_.at(place);
  }
  return view;
}

void Session::set_object(const stored::Port& port, ObjectRef object) {
  Slot& slot = slots_[port.slot()];
  reserve(slot, sizeof slot.object);
  slot.object = std::ssize(objects_);
  submitted().upload(slot.data, &slot.object, sizeof slot.object);
  objects_.push_back(std::move(object));
}

void Session::bind(const stored::Port& port, const TensorView& input) {
  if (port.object() != nullptr) return set_object(port, input.object);
  Slot& slot = slots_[port.slot()];
  if (can_borrow(input, *device_)) return borrow(slot, input.data);
  reserve(slot, input.bytes());
  transfer().copy_in(input, slot.data);
  if (!port.written() && can_borrow(input, host_device())) slot.on_host = input.data;
}

void Session::reserve(Slot& slot, int64_t bytes) {
  if (!slot.own.holds(bytes)) {
    if (slot.own.data() != nullptr) submitted();  // Deferred work may still use the old memory.
    slot.own.reserve(bytes, *device_);
    slot.moved_in = calls_;
  }
  slot.data = slot.own.data();
  slot.object = -1;
  slot.on_host = nullptr;
}

void Session::borrow(Slot& slot, void* memory) const {
  slot.data = memory;
  slot.moved_in = calls_;
  slot.on_host = nullptr;
}

std::string Session::with_advice(const std::string& text) const {
  return state_is_dirty_
             ? text + "\nThe state was partly updated: call reset() before the next call."
             : text;
}

void Session::fail(const CommandList& list) const {
  const stored::Message& message = *list.message;
  const std::string text =
      with_advice(fill_in(message.text()->str(), list.values_of(*message.registers())));
  if (message.subject() == stored::Subject::Data) throw DataError(text);
  throw InputError(text);
}

}  // namespace flambeau
