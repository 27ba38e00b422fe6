#include "runtime/vm/callees.h"

#include <cstdio>
#include <optional>

#include "runtime/devices/cublas.h"
#include "runtime/kv_cache/paged_cache.h"
#include "runtime/sort.h"

namespace flambeau {
namespace {

/// A visitor that checks a stored call against a built-in's signature, when a model is loaded.
class SignatureCheck {
 public:
  explicit SignatureCheck(const stored::Call& call) : call_(call) {}

  void input(InCall::Input /*unset*/, std::string_view object = {}) {
    port(*call_.inputs(), inputs_++, object);
  }
  void inputs(const std::vector<InCall::Input>& /*unset*/) {
    while (inputs_ < call_.inputs()->size()) input(nullptr);
  }
  void output(InCall::Output /*unset*/, std::string_view object = {}) {
    port(*call_.outputs(), outputs_++, object);
  }
  void number(int64_t /*unset*/) { ++numbers_; }
  void text(std::string_view /*unset*/) {}

  bool fits(const builtin::Traits& traits) const {
    return fits_ && inputs_ == call_.inputs()->size() && outputs_ == call_.outputs()->size() &&
           numbers_ == call_.numbers()->size() &&
           call_.returns_borrowed() == traits.returns_borrowed;
  }

 private:
  void port(const auto& ports, uint32_t position, std::string_view object) {
    fits_ = fits_ && position < ports.size() &&
            flatbuffers::GetStringView(ports[position]->object()) == object;
  }

  const stored::Call& call_;
  uint32_t inputs_ = 0, outputs_ = 0, numbers_ = 0;
  bool fits_ = true;
};

/// A visitor that fills in a built-in's operands from a call's frame.
class OperandBinder {
 public:
  explicit OperandBinder(CallFrame& frame) : frame_(frame) {}

  void input(InCall::Input& x, std::string_view /*object*/ = {}) { x = &frame_.inputs[inputs_++]; }
  void inputs(std::vector<InCall::Input>& rest) {
    while (inputs_ < frame_.inputs.size()) input(rest.emplace_back());
  }
  void output(InCall::Output& y, std::string_view /*object*/ = {}) {
    y = &frame_.outputs[outputs_++];
  }
  void number(int64_t& number) { number = frame_.numbers[numbers_++]; }
  void text(std::string_view& text) const { text = frame_.text; }

 private:
  CallFrame& frame_;
  size_t inputs_ = 0, outputs_ = 0, numbers_ = 0;
};

/// Returns nothing if the call is to another function.
template <class Builtin>
std::optional<Callee> bind_builtin(const stored::Call& call,
                                   void (*function)(const Builtin&, CallFrame&)) {
  constexpr builtin::Traits kTraits = Builtin::kTraits;
  if (call.function()->string_view() != kTraits.name) return std::nullopt;
  SignatureCheck check(call);
  Builtin().declare(check);
  if (!check.fits(kTraits)) {
    throw FormatError(cat("the model's call of ", kTraits.name, " does not fit its signature"));
  }
  const auto bound = [function](CallFrame& frame) {
    Builtin operands{};
    OperandBinder binder(frame);
    operands.declare(binder);
    function(operands, frame);
  };
  return Callee{bound, kTraits.takes_device_memory, kTraits.is_pure};
}

Ints integers_of(const TensorView& x) {
  const auto* first = static_cast<const int64_t*>(x.data);
  return {first, first + x.count()};
}

/// As `cat` gives it, without a stream.
std::string real_text(double x) {
  std::array<char, 16> text{};
  std::snprintf(text.data(), text.size(), "%g", x);
  return text.data();
}

void print(const builtin::Print<InCall>& call, CallFrame& /*frame*/) {
  constexpr int64_t kMostShown = 32;
  const auto show = [&](const TensorView* tensor) {
    const TensorView& x = *tensor;
    const std::string elements =
        join(sequence(0, std::min(x.count(), kMostShown)), ", ", [&](int64_t i) {
          return x.dtype == DType::I64 ? cat(static_cast<const int64_t*>(x.data)[i])
                                       : real_text(static_cast<const double*>(x.data)[i]);
        });
    return x.shape.empty() ? elements : cat("[", elements, x.count() > kMostShown ? ", ...]" : "]");
  };
  std::puts(fill_in(std::string(call.text), mapped(call.shown, show)).c_str());
  std::fflush(stdout);
}

void begin_step(const builtin::BeginStep<InCall>& call, CallFrame& frame) {
  call.step->object =
      ObjectRef::make<CacheStep>(call.cache->object, integers_of(*call.sequences),
                                 integers_of(*call.counts), call.tokens, frame.device);
  auto& step = call.step->object.as<CacheStep>();
  *call.positions = step.positions();
  *call.query_tiles = step.query_tiles();
  std::tie(*call.block_table, *call.token_table) = step.own_tables(0);
}

void read_group(const builtin::ReadGroup<InCall>& call, CallFrame& /*frame*/) {
  std::tie(*call.block_table, *call.token_table) =
      call.step->object.as<CacheStep>().own_tables(call.group);
}

void read_sources(const builtin::ReadSources<InCall>& call, CallFrame& /*frame*/) {
  std::tie(*call.block_table, *call.token_table) =
      call.step->object.as<CacheStep>().tables_of_sources(integers_of(*call.sources));
}

void open_layer(const builtin::OpenLayer<InCall>& call, CallFrame& /*frame*/) {
  *call.pool = call.step->object.as<CacheStep>().open(call.layer, call.window, call.pool->dtype,
                                                      {call.tokens, call.kv_heads, call.head_dim});
}

void read_states(const builtin::ReadStates<InCall>& call, CallFrame& /*frame*/) {
  std::tie(*call.runs, *call.saves) = call.step->object.as<CacheStep>().state_tables(call.group);
}

void open_states(const builtin::OpenStates<InCall>& call, CallFrame& /*frame*/) {
  *call.pool = call.step->object.as<CacheStep>().open_states(call.layer, call.elements);
}

void close_layer(const builtin::CloseLayer<InCall>& call, CallFrame& /*frame*/) {
  call.step->object.as<CacheStep>().close(call.layer, *call.pool);
}

void commit_step(const builtin::CommitStep<InCall>& call, CallFrame& /*frame*/) {
  call.step->object.as<CacheStep>().commit();
}

void draw(const builtin::Draw<InCall>& call, CallFrame& frame) {
  std::ranges::copy(frame.random.next(), static_cast<uint64_t*>(call.words->data));
}

void call_c(FlambeauFunction* function, const std::string& name, CallFrame& frame) {
  const auto value_of = [](const TensorView& x) {
    return FlambeauValue{x.data, x.shape.data(), std::ssize(x.shape), x.object.get()};
  };
  std::vector<FlambeauValue> outputs = mapped(frame.outputs, value_of);
  const char* failure = function(mapped(frame.inputs, value_of).data(), outputs.data());
  for (size_t i = 0; i < outputs.size(); ++i) {
    frame.outputs[i].object = ObjectRef(outputs[i].object);
  }
  if (failure != nullptr) throw InputError(cat(name, ": ", failure));
}

}  // namespace

Callee find_callee(const stored::Call& call, Program* library) {
  if (const auto callee = bind_builtin(call, cublas_matmul)) {
    load_cublas();
    return *callee;
  }
  for (const std::optional<Callee>& callee :
       {bind_builtin(call, print), bind_builtin(call, begin_step), bind_builtin(call, read_sources),
        bind_builtin(call, read_group), bind_builtin(call, open_layer),
        bind_builtin(call, read_states), bind_builtin(call, open_states),
        bind_builtin(call, close_layer), bind_builtin(call, commit_step),
        bind_builtin(call, sort_rows), bind_builtin(call, top_k_of_rows),
        bind_builtin(call, draw)}) {
    if (callee) return *callee;
  }
  const std::string name = call.function()->str();
  if (name.starts_with("flambeau.")) {
    throw FormatError(
        cat("the model calls ", name, ", which this release lacks; upgrade Flambeau"));
  }
  if (library == nullptr) throw FormatError(cat("the model's code lacks ", name));
  auto* function = reinterpret_cast<FlambeauFunction*>(library->find(name.c_str()));
  return {[function, name](CallFrame& frame) { call_c(function, name, frame); }};
}

}  // namespace flambeau
