#include "passes/quantise/weights.h"

#include <cstring>

namespace flambeau {
namespace {

template <class T>
Interval range_of(const Constant& constant, T mask = ~T()) {
  const std::string_view data = constant.data.view;
  T least = std::numeric_limits<T>::max(), most = std::numeric_limits<T>::min();
  for (size_t at = 0; at < data.size(); at += sizeof(T)) {
    T element = 0;
    std::memcpy(&element, data.data() + at, sizeof(T));
    least = std::min<T>(least, element & mask);
    most = std::max<T>(most, element & mask);
  }
  constant.data.evict();
  return {least, most};
}

/// Infinities and NaN have every bit of their exponent set.
template <class Bits>
bool is_below(const Constant& constant, Bits exponent) {
  return range_of(constant, exponent).hi < exponent;
}

/// A float has the same sign as its bits read as an integer, except -0, which reads as the least
/// integer.
template <class Bits>
bool is_sparse_and_positive(std::string_view data) {
  size_t positive = 0;
  for (size_t at = 0; at < data.size(); at += sizeof(Bits)) {
    Bits element = 0;
    std::memcpy(&element, data.data() + at, sizeof(Bits));
    if (element < 0 && element != std::numeric_limits<Bits>::min()) return false;
    if (element > 0) positive += sizeof(Bits);
  }
  return 0 < positive && positive < data.size() / 2;
}

}  // namespace

Weights::Weights(const Module& module) : notes_(module.weight_notes) {
  for (const Constant& constant : module.constants) sources_[constant.value] = {&constant};
  follow(module.prepare);
  follow(module.main);
}

void Weights::follow(const Function& function) {
  for (const Node& node : function.nodes) {
    for (const Function& region : node.regions) follow(region);
    if (!is_computation(node.op) || !mentioned_symbols(node).empty() ||
        !std::ranges::all_of(node.inputs, [&](const Value& x) { return has(x); })) {
      continue;
    }
    std::vector<const Constant*> all;
    for (const Value& input : node.inputs) {
      for (const Constant* source : sources_.at(input)) {
        if (!contains(all, source)) all.push_back(source);
      }
    }
    for (const Value& output : node.outputs) sources_[output] = all;
  }
}

bool Weights::all_sources(const Value& value,
                          const std::function<bool(const Constant&)>& test) const {
  return std::ranges::all_of(sources_.at(value), [&](const Constant* c) { return test(*c); });
}

const Constant* Weights::stored(const Value& value) const {
  const auto found = sources_.find(value);
  if (found == sources_.end() || found->second.empty()) return nullptr;
  return found->second[0]->value == value ? found->second[0] : nullptr;
}

// The weight is taken to be the largest source, since scales and a folded norm's statistics are
// smaller.
void Weights::note(const Value& value, const std::string& format, const std::string& reason) {
  const auto size = [](const Constant* c) { return element_count(c->value.shape())->range.hi; };
  const std::vector<const Constant*>& sources = sources_.at(value);
  if (sources.empty()) return;
  const Constant* largest = std::ranges::max(sources, {}, size);
  for (const Constant* source : sources) {
    const bool is_alike = source->value.rank() == largest->value.rank() &&
                          source->value.dtype() == largest->value.dtype();
    const bool is_noted = std::ranges::any_of(notes_, [&](const WeightNote& earlier) {
      return earlier.name == source->name && earlier.format == format;
    });
    if (!is_noted && (source == largest || (is_alike && is_float(source->value.dtype())))) {
      notes_.push_back({source->name, format, reason});
    }
  }
}

const Node* dequantise_behind(const Builder& b, const Value& weight) {
  const Node* producer = b.producer(weight);
  return producer != nullptr && producer->is<Dequantise>() ? producer : nullptr;
}

bool is_finite(const Constant& constant) {
  switch (constant.value.dtype()) {
    case DType::F16: return is_below<int16_t>(constant, 0x7C00);
    case DType::BF16: return is_below<int16_t>(constant, 0x7F80);
    case DType::F32: return is_below<int32_t>(constant, 0x7F800000);
    case DType::F64: return is_below<int64_t>(constant, 0x7FF0000000000000);
    case DType::F8E4M3: return is_below<int8_t>(constant, 0x7F);
    case DType::F8E5M2: return is_below<int8_t>(constant, 0x7C);
    case DType::F8E4M3Z:
    case DType::F8E5M2Z: return range_of<int8_t>(constant).lo != INT8_MIN;  // Their one NaN.
    default: return true;
  }
}

bool is_filter_bank(const Constant& constant) {
  switch (constant.value.dtype()) {
    case DType::F16:
    case DType::BF16: return is_sparse_and_positive<int16_t>(constant.data.view);
    case DType::F32: return is_sparse_and_positive<int32_t>(constant.data.view);
    default: return false;
  }
}

Interval range_of(const Constant& constant) {
  const DType dtype = constant.value.dtype();
  const Interval any{lowest_integer(dtype), highest_integer(dtype)};
  // A weight that is given after compiling has no data yet.
  if (constant.data.view.empty()) return any;
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return range_of<uint8_t>(constant);
    case DType::I8: return range_of<int8_t>(constant);
    case DType::I16: return range_of<int16_t>(constant);
    case DType::I32: return range_of<int32_t>(constant);
    case DType::I64: return range_of<int64_t>(constant);
    default: return any;
  }
}

}  // namespace flambeau
