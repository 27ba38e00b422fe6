#include "runtime/vm/callees.h"

#include <cstdio>

#include "abi/library_matmul.h"
#include "runtime/devices/cublas.h"
#include "runtime/kv_cache/paged_cache.h"

namespace flambeau {
namespace {

Ints integers_of(const TensorView& x) {
  const auto* first = static_cast<const int64_t*>(x.data);
  return {first, first + x.count()};
}

/// Each "{}" in the text stands for the next input, which is of int64 or float64.
void print(CallFrame& frame) {
  constexpr int64_t kMostShown = 32;
  const auto show = [&](const TensorView& x) {
    const std::string elements =
        join(sequence(0, std::min(x.count(), kMostShown)), ", ", [&](int64_t i) {
          return x.dtype == DType::I64 ? cat(static_cast<const int64_t*>(x.data)[i])
                                       : cat(static_cast<const double*>(x.data)[i]);
        });
    return x.shape.empty() ? elements : cat("[", elements, x.count() > kMostShown ? ", ...]" : "]");
  };
  std::puts(fill_in(std::string(frame.text), mapped(frame.inputs, show)).c_str());
  std::fflush(stdout);
}

/// (cache, sequences, counts; tokens) to the step and its tables.
void begin_step(CallFrame& frame) {
  const ObjectRef step = ObjectRef::make<CacheStep>(
      frame.inputs.at(0).object, integers_of(frame.inputs.at(1)), integers_of(frame.inputs.at(2)),
      frame.numbers.at(0), frame.device);
  frame.outputs.at(0).object = step;
  size_t next = 1;
  for (TensorView& table : step.as<CacheStep>().tables()) {
    frame.outputs.at(next++) = std::move(table);
  }
}

/// (step; layer, window, tokens, heads, width) to the layer's pool, for the model to write to.
void open_layer(CallFrame& frame) {
  TensorView& pool = frame.outputs.at(0);
  pool = frame.inputs.at(0).object.as<CacheStep>().open(frame.numbers.at(0), frame.numbers.at(1),
                                                        pool.dtype, part(frame.numbers, 2));
}

/// (step, pool; layer)
void close_layer(CallFrame& frame) {
  frame.inputs.at(0).object.as<CacheStep>().close(frame.numbers.at(0), frame.inputs.at(1));
}

void commit_step(CallFrame& frame) { frame.inputs.at(0).object.as<CacheStep>().commit(); }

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

Callee find_callee(const std::string& name, Program* library) {
  if (name == "flambeau.print") return {print};
  if (name == "flambeau.cache.begin") return {begin_step};
  if (name == "flambeau.cache.open") return {open_layer, true};
  if (name == "flambeau.cache.close") return {close_layer, true};
  if (name == "flambeau.cache.commit") return {commit_step};
  if (name == kLibraryMatmul) return cublas_matmul();
  if (name.starts_with("flambeau.")) {
    throw FormatError(
        cat("the model calls ", name, ", which this release lacks; upgrade Flambeau"));
  }
  if (library == nullptr) throw FormatError(cat("the model's code lacks ", name));
  auto* function = reinterpret_cast<FlambeauFunction*>(library->find(name.c_str()));
  return {[function, name](CallFrame& frame) { call_c(function, name, frame); }};
}

}  // namespace flambeau
