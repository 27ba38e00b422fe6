#include "passes/lower/layer.h"

#include "expr/traverse.h"
#include "loops/views.h"
#include "passes/lower/contractions.h"

namespace flambeau {

std::optional<Value> Layer::weight_of(const Node& node) {
  if (node.is<Conv>()) return node.inputs[Conv::kWeight];
  return node.is<Matmul>() || node.is<GroupedMatmul>() ? std::optional(node.inputs[Matmul::kRight])
                                                       : std::nullopt;
}

std::string Layer::unsuited(const Node& node) {
  const Value& weight = node.inputs[Matmul::kRight];
  if (!element_count(weight.shape()).as_int()) return "its size is dynamic";
  if (std::ranges::any_of(node.inputs, [](const Value& x) { return x.type().bytes().is(0); })) {
    return "the product is empty";
  }
  if (node.is<Matmul>() && weight.rank() > 2) return "it is a batch of matrices";
  const Layer layer = of(node);
  if (!layer.data.size(-1).as_int()) return "the depth of the product is dynamic";
  const bool is_thin =
      layer.channels() < kPanelWidth || proved(layer.im2col.filters() < kFewestColumns);
  return layer.groups() > 1 && is_thin ? "its groups are too small to gain from integers" : "";
}

int64_t Layer::depth_axis(const Node& node) {
  return node.is<Matmul>() && !node.as<Matmul>()->transposed ? 0 : 1;
}

Layer Layer::of(const Node& node) {
  if (node.is<GroupedMatmul>()) {
    const Value& data = node.inputs[GroupedMatmul::kLeft];
    const Tensor weight = transpose(node.inputs[GroupedMatmul::kRight], 1, 2);
    return {Im2col(Conv(), data.shape(), part(weight.shape(), 1)),
            data,
            weight,
            {},
            {node.inputs[GroupedMatmul::kEnds]}};
  }
  const auto* matmul = node.as<Matmul>();
  const Value &data = node.inputs[Conv::kData], &given = node.inputs[Conv::kWeight];
  const Tensor weight =
      matmul != nullptr && !matmul->transposed ? transpose(given, 0, 1) : Tensor(given);
  const int64_t last = data.rank() - 1;
  return {Im2col(matmul != nullptr ? Conv() : *node.as<Conv>(), data.shape(), weight.shape()),
          move_axis(data, 1, last), move_axis(weight, 1, last), part(node.inputs, Conv::kBias)};
}

int64_t Layer::channels() const { return constant(weight.size(-1)); }

Tensor Layer::for_each_row(Builder& b, const Tensor& x) const {
  if (ends.empty()) return expand(x, data.shape());
  const Tensor numbers = expand(iota({x.size(0), 1, 1}), {x.size(0), data.size(0), 1});
  const Value expert = b.emit(GroupedMatmul::pick_groups(numbers, ends[0]));
  return compute(data.shape(), [&](const Index& i) {
    return read_clamped(x, {cast(DType::Index, expert({i[0], 0})), i[1]});
  });
}

Tensor Layer::widened_data(const Tensor& image, int64_t count) const {
  if (channels() % count == 0) return image;
  const Shape pixels = without(image.shape(), image.rank() - 1);
  const Tensor wide =
      padded_to_multiple(reshape(image, joined(pixels, {groups(), channels()})), count);
  return reshape(wide, joined(pixels, {groups() * wide.size(-1)}));
}

// Quantised weights are packed into panels for a GPU too.
Tensor Layer::multiply(Builder& b, const Encoding& left, const Tensors& rows, const Encoding& right,
                       const Tensors& columns) const {
  const Value products =
      emit_contraction(b, {im2col.filters(), left, right}, rows, columns, /*packs=*/true, ends);
  return ends.empty() ? im2col.image(b, products) : Tensor(products);
}

Value Layer::finish(Builder& b, const Tensor& image) const {
  return with_channels_second(b, image, bias);
}

std::string describe(const Encoding& weights) {
  const Codes* codes = weights.format->codes;
  const std::string kind =
      codes == nullptr || codes->meaning == Codes::kSigned || codes->meaning == Codes::kUnsigned
          ? cat("int", weights.format->bits())
          : std::string(codes->name);
  return cat(kind, " in blocks of ", weights.has_groups ? weights.group() : weights.block);
}

}  // namespace flambeau
