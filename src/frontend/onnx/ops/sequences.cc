// Sequences and optionals. They exist only while importing, so their lengths must be known then.
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

/// The position in an input, among `count` items. It may be `beyond` past the last.
int64_t position_in(Operation& op, int64_t input, int64_t count, int64_t beyond) {
  const int64_t given = op.has(input) ? op.integer(input) : count - 1 + beyond;
  require(-count <= given && given < count + beyond, "position ", given,
          " is not in a sequence of ", count);
  return given < 0 ? given + count : given;
}

Outputs item_at(Operation& op) {
  const Tensors items = op.input(0).sequence();
  return items[position_in(op, 1, std::ssize(items), 0)];
}

Outputs insert_item(Operation& op) {
  const Tensors items = op.input(0).sequence();
  return Binding{inserted(items, position_in(op, 2, std::ssize(items), 1), op.tensor(1))};
}

Outputs erase_item(Operation& op) {
  const Tensors items = op.input(0).sequence();
  return Binding{without(items, position_in(op, 1, std::ssize(items), 0))};
}

Outputs split_into_sequence(Operation& op) {
  const Tensor x = op.tensor(0);
  const int64_t axis = op.axis("axis", x.rank(), 0);
  const bool drops_axis = !op.flag("keepdims", true) && !op.has(1);
  const Shape lengths = op.has(1) ? checked_shape(op.b, op.numbers(1)) : Shape{1};
  const int64_t count = op.has(1) && op.tensor(1).rank() > 0
                            ? std::ssize(lengths)
                            : op.fixed(ceil_div(x.size(axis), lengths.at(0)));
  kItems.check(count);
  if (drops_axis) return Binding{aten_results(op.b, "unbind", {{"self", x}, {"dim", axis}}, count)};
  return Binding{count == 0
                     ? Tensors()
                     : aten_results(op.b, "split",
                                    {{"self", x}, {"split_size", lengths}, {"dim", axis}}, count)};
}

Outputs join_sequence(Operation& op) {
  const Tensors items = alike(op.input(0).sequence());
  require(!items.empty(), "the sequence is empty");
  return op.aten(op.flag("new_axis") ? "stack" : "cat",
                 {{"tensors", items}, {"dim", op.integer("axis")}});
}

Outputs map_sequences(Operation& op) {
  std::vector<Tensors> results(op.output_count());
  const size_t count = op.input(0).sequence().size();
  for (size_t k = 0; k < count; ++k) {
    const Bindings made = op.run(
        "body", op.b, mapped(sequence(0, op.input_count()), [&](int64_t position) {
          const Binding input = op.input(position);
          return std::holds_alternative<Tensor>(input.value) ? input
                                                             : Binding{input.sequence().at(k)};
        }));
    for (size_t i = 0; i < results.size(); ++i) results[i].push_back(made.at(i).tensor());
  }
  return mapped(results, [](const Tensors& items) { return Binding{items}; });
}

}  // namespace

Converters sequences() {
  using O = Operation&;
  return {
      {"SequenceEmpty", [](O op) { return op.ignore("dtype"), Binding{Tensors()}; }},
      {"SequenceConstruct", [](O op) { return Binding{op.tensors()}; }},
      {"SequenceLength",
       [](O op) { return full({}, cast(DType::I64, op.input(0).sequence().size())); }},
      {"SequenceAt", item_at},
      {"SequenceInsert", insert_item},
      {"SequenceErase", erase_item},
      {"SplitToSequence", split_into_sequence},
      {"ConcatFromSequence", join_sequence},
      {"SequenceMap", map_sequences},
      {"Optional", [](O op) { return op.ignore("type"), op.input(0); }},
      {"OptionalHasElement", [](O op) { return full({}, !op.input(0).is_empty()); }},
      {"OptionalGetElement",
       [](O op) {
         require(op.has(0), "the optional is empty");
         return op.input(0);
       }},
  };
}

}  // namespace flambeau::onnx
