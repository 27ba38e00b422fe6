// A convolution as a matrix product, over channels-last data. Each output pixel's receptive field
// is a row of the left matrix. That matrix is a view, and is never stored.
#pragma once

#include "graph/builder.h"

namespace flambeau {

/// Images are [batch, space..., entries]. An entry is a channel or, in a quantised image, a packed
/// word or a scale that covers several channels. Each group's entries are contiguous.
class Im2col {
 public:
  /// The shapes are those of the operator's operands.
  Im2col(Conv conv, const Shape& data, const Shape& weight);

  const Conv& conv() const { return conv_; }
  const Shape& window() const { return window_; }
  /// [batch, space...] of the result.
  const Shape& pixels() const { return pixels_; }
  /// The number of filters in one group.
  const Expr& filters() const { return filters_; }

  bool has_padding() const { return conv_.padding != Ints(conv_.padding.size()); }
  Tensor padded(const Tensor& image, const Expr& fill) const;
  /// The element that one filter tap reads for an output pixel. `tap` is a position in the window,
  /// followed by an entry within the group.
  Expr under_tap(const Tensor& padded, const Index& pixel, const Expr& group,
                 const Index& tap) const;

  /// [groups, pixels, taps and entries]. Any padding is stored first, so that the hot loop tests no
  /// bounds.
  Tensor rows(Builder& b, const Tensor& image) const;
  Tensor rows_of_padded(const Tensor& padded) const;
  /// From [filters, window..., entries] to [groups, filters of a group, taps and entries].
  Tensor columns(const Tensor& weight) const;
  /// From [groups, pixels, filters of a group] to an image.
  Tensor image(Builder& b, const Value& products) const;

 private:
  Conv conv_;
  Shape window_, pixels_;
  Expr channels_, filters_;
};

/// From a channels-last image to a convolution's result.
Value with_channels_second(Builder& b, const Tensor& image, const Values& bias);

}  // namespace flambeau
