// A matmul, a convolution or a product of experts, as the passes that quantise see them. A matmul
// is a convolution with no spatial axes.
#pragma once

#include "passes/lower/im2col.h"

namespace flambeau {

struct Layer {
  Im2col im2col;
  Tensor data;    ///< [batch, space..., channels]
  Tensor weight;  ///< [filters, window..., channels of a group]
  Values bias;    ///< One or none.
  /// For experts, their ends. The weight is then [experts, filters, channels].
  Tensors ends = {};

  /// The operand that is the weight, if the node is such a layer.
  static std::optional<Value> weight_of(const Node& node);
  /// Why its shapes do not suit a contraction of narrow numbers, or nothing if they do.
  static std::string unsuited(const Node& node);
  /// For a node that suits.
  static Layer of(const Node& node);

  /// Where the channels are in the node's own weight.
  static int64_t depth_axis(const Node& node);

  /// The two matrices of the product, from an image and from a weight, or from a part of those.
  Tensor rows(Builder& b, const Tensor& image) const {
    return ends.empty() ? im2col.rows(b, image) : image;
  }
  Tensor columns(const Tensor& x) const { return ends.empty() ? im2col.columns(x) : x; }
  int64_t groups() const { return im2col.conv().groups; }
  int64_t channels() const;  ///< Of one group.
  /// Fills each group's channels out with zeros, to a multiple of `count`.
  Tensor widened_data(const Tensor& image, int64_t count) const;

  /// The product of the parts of two operands, as an image.
  Tensor multiply(Builder& b, const Encoding& left, const Tensors& rows, const Encoding& right,
                  const Tensors& columns) const;
  /// The node's result.
  Value finish(Builder& b, const Tensor& image) const;
};

/// Fills the last axis out with zeros, to a multiple of `count`.
Tensor padded_to_multiple(const Tensor& x, int64_t count);

/// The length of block that wastes least on rows of `depth` elements.
int64_t block_for(int64_t depth, int64_t longest = 128);

/// "int8, in blocks of 128", for `inspect`.
std::string describe(const Encoding& weights);

}  // namespace flambeau
