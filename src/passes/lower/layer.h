// A matmul, a convolution or a mixture of experts' grouped matmul, as the quantising passes see it.
// A matmul is treated as a convolution with no spatial axes.
#pragma once

#include "passes/lower/im2col.h"

namespace flambeau {

struct Layer {
  Im2col im2col;
  Tensor data;    ///< [batch, space..., channels]
  Tensor weight;  ///< [filters, window..., channels of a group]
  Values bias;    ///< One or none.
  /// For a grouped matmul, the row where each expert's rows end. The weight is then [experts,
  /// filters, channels].
  Tensors ends = {};

  /// The operand that is the weight, if the node is such a layer.
  static std::optional<Value> weight_of(const Node& node);
  /// Why the node's shapes do not suit a quantised contraction. Empty if they do.
  static std::string unsuited(const Node& node);
  /// `unsuited(node)` must be empty.
  static Layer of(const Node& node);

  /// The axis of the input channels (K) in the node's weight operand.
  static int64_t depth_axis(const Node& node);

  /// The left and right matrices of the product, from an image and a weight, or from one part of
  /// their encoding, such as the scales.
  Tensor rows(Builder& b, const Tensor& image) const {
    return ends.empty() ? im2col.rows(b, image) : image;
  }
  Tensor columns(const Tensor& x) const { return ends.empty() ? im2col.columns(x) : x; }
  int64_t groups() const { return im2col.conv().groups; }
  /// [experts] for a grouped matmul, and otherwise no axes.
  Shape experts() const { return ends.empty() ? Shape() : ends[0].shape(); }
  /// Spreads a tensor of [experts..., channels] to the shape of `data`, so that each row gets the
  /// entries of its own expert. The layer must have one group.
  Tensor for_each_row(Builder& b, const Tensor& x) const;
  int64_t channels() const;  ///< Of one group.
  /// Pads each group's channels with zeros, to a multiple of `count`.
  Tensor widened_data(const Tensor& image, int64_t count) const;

  /// The product of two encoded operands, as an image.
  Tensor multiply(Builder& b, const Encoding& left, const Tensors& rows, const Encoding& right,
                  const Tensors& columns) const;
  /// The node's result: the image with its channels second, plus the bias.
  Value finish(Builder& b, const Tensor& image) const;
};

/// Text such as "int8 in blocks of 128", for `inspect`.
std::string describe(const Encoding& weights);

}  // namespace flambeau
