// The part of GraphImporter for operators that see how PyTorch lays a tensor out in memory.
#include "expr/traverse.h"
#include "frontend/pt2/graph_importer.h"
#include "loops/views.h"

namespace flambeau {

namespace {

bool names_memory_format(const pt2::Node& node) {
  constexpr std::string_view kPreserveFormat = "4";
  return std::ranges::any_of(node.arguments, [&](const auto& each) {
    const auto* opaque = each.second.template as<Opaque>();
    return opaque != nullptr && opaque->kind == "memory_format" && opaque->text != kPreserveFormat;
  });
}

}  // namespace

// An operator that is missing from this list only makes a guard stricter than it need be.
bool fixes_layout(const pt2::Node& node) {
  constexpr auto kRowMajor = std::to_array<std::string_view>(
      {"contiguous", "linear", "matmul", "mm", "bmm", "addmm", "embedding", "layer_norm", "softmax",
       "log_softmax", "new_empty", "new_zeros", "new_ones", "new_full"});
  return names_memory_format(node) || contains(kRowMajor, base_name(node.origin.op));
}

bool is_channels_last(const pt2::TensorMeta& meta) {
  int64_t expected = 1;
  for (size_t k = 0; k < meta.sizes.size(); ++k) {
    const size_t axis =
        (meta.sizes.size() + 1 - k) % meta.sizes.size();  // 1, 0, then from the last.
    if (axis == 0) continue;
    if (meta.sizes[axis].hint != 1 && meta.strides[axis].hint != expected) return false;
    if (__builtin_mul_overflow(expected, meta.sizes[axis].hint.value_or(0), &expected)) {
      return false;
    }
  }
  return meta.sizes.size() >= 4 && (meta.sizes[0].hint == 1 || meta.strides[0].hint == expected);
}

std::vector<StrideGuard::StrideClass> GraphImporter::stride_classes_in(
    const pt2::Argument& argument) const {
  std::vector<StrideGuard::StrideClass> stride_classes;
  for (const pt2::Name& name : argument.names()) {
    const auto found = names_.find(name.text);
    const Alias* alias = found == names_.end() ? nullptr : std::get_if<Alias>(&found->second);
    if (alias != nullptr) stride_classes.push_back(alias->stride_class());
  }
  return stride_classes;
}

void GraphImporter::note_operands(const pt2::Node& node) {
  layout_sources_.clear();
  for (const auto& [name, argument] : node.arguments) {
    layout_sources_ = joined(std::move(layout_sources_), stride_classes_in(argument));
  }
  for (const StrideGuard::StrideClass stride_class : layout_sources_) {
    context_.strides.note_read(stride_class, b_);
  }
  if (fixes_layout(node)) layout_sources_.clear();
}

bool strides_decide_aliasing(const pt2::Node& node) {
  const std::string name = base_name(node.origin.op);
  return (name != "to" && name != "type_as") || names_memory_format(node);
}

/// The condition on sizes under which the node is a view, or a copy, as it was at export. PyTorch
/// copies if it must merge two axes whose strides are not contiguous. It ignores axes of size 1, so
/// a dynamic size can turn a copy into a view.
Expr GraphImporter::aliases_as_recorded(const pt2::Node& node, const Shape& from, const Shape& to,
                                        bool is_view) const {
  if (names_memory_format(node) || element_count(from).as_int()) return true;
  Exprs strides;
  for (const pt2::Size& stride : meta_of(node.arguments.at(0).second).strides) {
    const std::optional<Expr> known = symbols_.find(stride);
    if (!known) return true;
    strides.push_back(*known);
  }
  // Being contiguous means that all axes can be merged, along with an extra last one of stride 1.
  const std::string name = base_name(node.origin.op);
  const bool merges_all = name == "contiguous" || name == "ravel";
  const int64_t rank = std::ssize(from);
  Expr copies = false;
  for (int64_t outer = 0; outer < rank; ++outer) {
    Expr is_merged = from[outer] > 1;
    for (int64_t axis = 1; !merges_all && axis < std::ssize(to); ++axis) {
      is_merged =
          is_merged && ne(element_count(part(from, outer + 1)), element_count(part(to, axis)));
    }
    for (int64_t inner = outer + 1; inner < rank; ++inner) {
      copies = copies || (is_merged && from[inner] > 1 &&
                          ne(strides.at(outer), strides.at(inner) * from[inner]));
      is_merged = is_merged && eq(from[inner], 1);
    }
    if (merges_all) copies = copies || (is_merged && ne(strides.at(outer), 1));
  }
  return eq(element_count(from), 0) || (is_view ? !copies : copies);
}

bool asks_layout(std::string_view op) {
  return op.starts_with("aten.sym_stride.") || op.starts_with("aten.sym_storage_offset.") ||
         op.starts_with("aten.sym_is_contiguous.");
}

/// Answers a query for a stride, an offset or contiguity with what PyTorch recorded. That is valid
/// for inputs with the example's layout.
Expr GraphImporter::recorded_layout(const pt2::Node& node) {
  const Alias& alias = alias_of(node.arguments.at(0).second);
  const pt2::TensorMeta* base = alias.storage()->meta;
  context_.strides.pin(alias.stride_class());
  if (const auto* literal = node.outputs.at(0).as<Expr>()) return *literal;
  const pt2::Size& recorded = graph_.numbers.at(node.outputs[0].names().at(0).text);
  if (symbols_.find(recorded) || base == nullptr ||
      node.origin.op != "aten.sym_storage_offset.default") {
    return known(recorded);
  }
  // The view begins at a position that depends on data.
  Expr offset = known(base->offset);
  for (size_t axis = 0; axis < base->strides.size(); ++axis) {
    offset = offset + alias.origin().at(axis) * known(base->strides[axis]);
  }
  return offset;
}

Expr GraphImporter::known(const pt2::Size& size) const {
  const std::optional<Expr> value = symbols_.find(size);
  if (!value) refuse({"a layout that follows from the sizes", size.text});
  return *value;
}

/// Extra arguments for as_strided and resize_: the flat storage behind the first argument, in
/// PyTorch's order, and that argument's place in it. The storage starts at the argument's first
/// element, unless the call gives an offset.
NamedArgs GraphImporter::storage_of(const pt2::Node& node) {
  const pt2::Argument& first = node.arguments.at(0).second;
  Storage& storage = *alias_of(first).storage();
  context_.strides.pin(alias_of(first).stride_class());
  const Value base = storage.value(b_);
  const Exprs strides =
      storage.meta == nullptr
          ? Exprs()
          : mapped(storage.meta->strides, [&](const pt2::Size& stride) { return known(stride); });
  const Expr begin = storage.meta == nullptr ? 0 : known(storage.meta->offset);
  const bool absolute = std::ranges::any_of(node.arguments, [](const auto& each) {
    return each.first == "storage_offset" && each.second.template as<std::monostate>() == nullptr;
  });
  const Expr skipped = (absolute ? 0 : known(meta_of(first).offset)) - begin;
  Ints order = sequence(0, base.rank());
  if (!strides.empty()) {
    std::ranges::sort(order, {},
                      [&](int64_t axis) { return std::pair(-guess(strides[axis]), axis); });
  }
  const Shape shape = picked(base.shape(), order);
  // In strides, PyTorch counts an axis of n elements as max(n, 1). That differs from n only for an
  // empty tensor.
  const auto may_be_dense = [](const Expr& stride, const Shape& inner) {
    const Shape padded = mapped(inner, [](const Expr& n) { return max(n, 1); });
    return stride == element_count(inner) || stride == element_count(padded);
  };
  for (int64_t i = 0; i < std::ssize(strides); ++i) {
    if (shape[i].is(1) || may_be_dense(strides[order[i]], part(shape, i + 1))) {
      continue;
    }
    refuse({"a tensor whose elements fill its storage", "one with gaps or repeats",
            "call contiguous() first"});
  }
  if (!proved(begin <= 0)) {
    refuse({"a tensor at the start of its storage", cat("an offset of ", begin), "clone it first"});
  }
  const Expr count = element_count(shape);
  return {{"storage", {slice(reshape(permute(base, order), {count}), 0, skipped, count - skipped)}},
          {"self_stride",
           {mapped(meta_of(first).strides,
                   [&](const pt2::Size& stride) { return Arg{known(stride)}; })}},
          {"self_offset", {known(meta_of(first).offset) - begin - skipped}}};
}

}  // namespace flambeau
