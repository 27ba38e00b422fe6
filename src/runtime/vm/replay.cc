// The part of a session that executes commands.
#include <cstring>

#include "base/error.h"
#include "runtime/inputs.h"
#include "runtime/vm/session.h"

namespace flambeau {

Planner::List Session::replay(int function, Planner::List list, uint32_t stop) {
  using enum CommandList::Exit;
  while (true) {
    awaited_.clear();
    for (const Command& command : list->commands) {
      std::visit([this](const auto& each) { execute(each); }, command);
    }
    if (list->exit == Stop) return list;
    if (list->exit == Failed) fail(*list);
    if (list->exit == Read) read(*list);
    poll();
    list = planner_.after(function, *list, awaited_, stop);
  }
}

void Session::read(const CommandList& list) {
  awaited_.resize(list.slots.size());
  std::vector<Download> downloads;
  for (size_t i = 0; i < list.slots.size(); ++i) {
    const Slot& slot = slots_[list.slots[i]];
    if (const void* readable = device_->is_host() ? slot.data : slot.on_host) {
      std::memcpy(&awaited_[i], readable, sizeof(int64_t));
    } else {
      downloads.push_back({&awaited_[i], slot.data, sizeof(int64_t)});
    }
  }
  if (downloads.empty()) return;
  for (size_t i = 0; i < std::min(list.finished_outputs.size(), early_outputs_.size()); ++i) {
    if (early_outputs_[i].to == nullptr) continue;
    early_outputs_[i].from = slots_[list.finished_outputs[i]].data;
    downloads.push_back(early_outputs_[i]);
  }
  submitted().download_all(downloads);
}

Device& Session::submitted() {
  recorder_.submit(*device_, scratch_.data());
  return *device_;
}

bool Session::can_record(std::span<const int> slots) const {
  return device_->records() && !observer_ && !launcher_ &&
         std::ranges::none_of(slots, [&](int slot) { return slots_[slot].moved_in == calls_; });
}

void Session::execute(const command::Reserve& command) {
  const auto lent = std::ranges::find(lent_, command.slot, &std::pair<int, void*>::first);
  if (lent == lent_.end()) return reserve(slots_[command.slot], command.bytes);
  borrow(slots_[command.slot], lent->second);
}

void Session::execute(const command::Copy& copy) {
  void *to = slots_[copy.to].data, *from = slots_[copy.from].data;
  if (!can_record({{copy.to, copy.from}})) return submitted().copy(to, 0, from, 0, copy.bytes);
  for (const void* memory : {to, from}) recorder_.depends_on(memory);
  recorder_.depends_on({&copy.bytes, 1});
  recorder_.add(
      [to, from, bytes = copy.bytes](Queue& queue) { queue.copy(to, 0, from, 0, bytes); });
}

void Session::execute(const command::Launch& launch) {
  buffers_.clear();
  for (const int slot : launch.slots) buffers_.push_back(slots_[slot].data);
  if (can_record(launch.slots)) return record(launch);
  scratch_.reserve(launch.all_scratch_bytes, submitted());
  KernelCall call = launch.call;
  call.buffers = buffers_;
  call.scalars = launch.scalars;
  call.scratch = scratch_.data();
  if (launcher_) return launcher_(*launch.site, call);
  if (call.workers > 1 && device_->is_host() && !caller_) caller_.emplace();
  if (!observer_) return launch_in_slices(call, launch.work);
  const auto start = std::chrono::steady_clock::now();
  observer_({launch.site, &call, start, device_->time(call), launch.operations, launch.bytes});
}

void Session::record(const command::Launch& launch) {
  recorder_.depends_on(launch.site);
  for (const void* memory : buffers_) recorder_.depends_on(memory);
  recorder_.depends_on(launch.scalars);
  recorder_.depends_on({{launch.call.tasks, launch.call.scratch_bytes}});
  recorder_.add([this, call = launch.call, buffers = buffers_, scalars = launch.scalars,
                 scratch_bytes = launch.all_scratch_bytes](Queue& queue) mutable {
    scratch_.reserve(scratch_bytes, *device_);
    call.buffers = buffers;
    call.scalars = scalars;
    call.scratch = scratch_.data();
    queue.launch(call);
  });
}

void Session::launch_in_slices(KernelCall& call, int64_t work) {
  constexpr int64_t kWorkInSlice = int64_t{1} << 31;  // About a tenth of a second of a matmul.
  constexpr int64_t kTasksForWorker = 16;             // With fewer, load imbalance would show.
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
  std::vector<Download> downloads;
  const auto operand = [&](const stored::Port& port, const Ints& shape, bool is_input) {
    TensorView view = view_of(port, shape);
    if (!is_staged || port.object() != nullptr) return view;
    view.data = slots_[port.slot()].on_host;
    if (view.data == nullptr) {
      copies.emplace_back().reserve(view.bytes());
      view.data = copies.back().data();
      if (is_input && view.count() != 0) {
        downloads.push_back({view.data, slots_[port.slot()].data, view.bytes()});
      }
    }
    return view;
  };
  CallFrame frame{{},       {},       call.numbers,      site.text()->string_view(),
                  *device_, scratch_, model_->threads(), random_in_call_};
  for (const stored::Port* port : *site.inputs()) {
    frame.inputs.push_back(operand(*port, call.input_shapes[frame.inputs.size()], true));
  }
  for (const stored::Port* port : *site.outputs()) {
    const bool has_memory = !site.returns_borrowed() && port->object() == nullptr;
    frame.outputs.push_back(has_memory
                                ? operand(*port, call.output_shapes[frame.outputs.size()], false)
                                : TensorView{.dtype = static_cast<DType>(port->dtype())});
  }
  if (is_staged || callee.is_pure) submitted();
  if (!downloads.empty()) device_->download_all(downloads);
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
  for (size_t axis = 0; call.returns_borrowed() && axis < port.sizes()->size(); ++axis) {
    awaited_.push_back(result.shape.at(axis));
  }
  Slot& slot = slots_[port.slot()];
  if (is_staged) {
    reserve(slot, result.bytes());
    device_->upload(slot.data, result.data, result.bytes());
  } else {
    slot.data = result.data;
    slot.on_host = nullptr;
  }
}

}  // namespace flambeau
