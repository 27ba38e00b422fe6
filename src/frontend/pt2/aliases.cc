#include "frontend/pt2/aliases.h"

#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/views.h"

namespace flambeau {
namespace {

/// The (size, stride) of each axis, after dropping axes of size one and merging adjacent axes
/// wherever their strides allow.
std::optional<std::vector<std::pair<int64_t, int64_t>>> runs_of(const pt2::TensorMeta& meta) {
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (size_t axis = 0; axis < meta.sizes.size(); ++axis) {
    const std::optional<int64_t> size = meta.sizes[axis].hint, stride = meta.strides[axis].hint;
    if (!size || !stride) return std::nullopt;
    if (*size == 1) continue;
    if (!runs.empty() && runs.back().second == *size * *stride) {
      runs.back() = {runs.back().first * *size, *stride};
    } else {
      runs.emplace_back(*size, *stride);
    }
  }
  return runs;
}

/// For sizes with no example, a row-major layout is the only one that is recognised.
bool looks_row_major(const pt2::TensorMeta& meta) {
  const auto complexity = [](const pt2::Size& stride) {
    return std::pair(stride.hint.value_or(INT64_MAX), stride.text.size());
  };
  return meta.strides.empty() || (meta.strides.back().hint == 1 &&
                                  std::ranges::is_sorted(meta.strides, std::greater(), complexity));
}

}  // namespace

const Value& Storage::value(Builder& b) {
  if (source && source->alias.read(b) != source->seen) {
    source->seen = source->alias.read(b);
    current = b.emit(compute(current.shape(), source->reinterpretation.show(source->seen)));
  }
  return current;
}

Alias::Alias(std::shared_ptr<Storage> storage)
    : storage_(std::move(storage)),
      shape_(storage_->current.shape()),
      position_(coordinates(shape_)) {}

std::optional<Alias> Alias::view(const Tensor& formula, const Value& source) const {
  const Expr& element = formula.element();
  if (element.kind() != Kind::Load || element.arg(0) != source.memory()) return std::nullopt;
  Alias result = *this;
  result.shape_ = formula.shape();
  result.position_ =
      mapped(position_, [&](const Expr& i) { return Tensor(shape_, i)(part(element.args(), 1)); });
  result.cached_.reset();
  return result;
}

Alias Alias::view(Builder& b, const Reinterpretation& reinterpretation, const Value& shown,
                  const pt2::TensorMeta* meta) {
  Alias result(shown, meta);
  result.storage_->source = std::make_shared<ViewSource>(*this, reinterpretation, read(b));
  result.storage_->is_lazy = storage_->is_lazy != reinterpretation.conjugates;
  result.stride_class_ = stride_class_;
  return result;
}

Value Alias::read(Builder& b) {
  const Value& base = storage_->value(b);
  if (!cached_ || cached_->second != base) cached_.emplace(b.emit(over(base)), base);
  return cached_->first;
}

void Alias::remember(const Value& value) { cached_.emplace(value, storage_->current); }

void Alias::write(Builder& b, const Tensor& value) {
  const Value base = storage_->value(b), update = b.emit(value);
  if (const auto place = follow(over(base), base, coordinates(base.shape()))) {
    storage_->current = b.emit(Tensor(base.shape(), update(*place)));
  } else {
    const Tensor offsets(shape_, cast(DType::I64, flatten(position_, base.shape())));
    storage_->current = b.emit(Scatter::at(base.shape(), offsets), {base, offsets, update});
  }
  storage_->written = true;
  if (ViewSource* source = storage_->source.get()) {
    const Tensor updated = source->reinterpretation.update(source->seen, storage_->current);
    source->alias.write(b, compute(source->alias.shape(), updated));
    source->seen = source->alias.read(b);
  }
}

std::vector<double> example_strides(const pt2::TensorMeta& meta) {
  return mapped(sequence(0, std::ssize(meta.strides)), [&](int64_t axis) {
    const bool moves = meta.sizes[axis].hint.value_or(0) > 1;
    return static_cast<double>(moves ? meta.strides[axis].hint.value_or(0) : 0);
  });
}

bool same_addresses(const pt2::TensorMeta& source, const pt2::TensorMeta& result) {
  if (source.device != result.device) return false;
  const auto ours = runs_of(source), theirs = runs_of(result);
  if (ours && theirs) return ours == theirs && source.offset.hint == result.offset.hint;
  const auto texts = [](const pt2::TensorMeta& meta) {
    return mapped(meta.strides, [](const pt2::Size& s) { return s.text; });
  };
  return texts(source) == texts(result) || (looks_row_major(source) && looks_row_major(result));
}

}  // namespace flambeau
