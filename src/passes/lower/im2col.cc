#include "passes/lower/im2col.h"

#include "loops/views.h"

namespace flambeau {

Im2col::Im2col(Conv conv, const Shape& data, const Shape& weight)
    : conv_(std::move(conv)),
      window_(part(weight, 2)),
      pixels_(without(conv_.result_shape(data, weight), 1)),
      channels_(weight[0]),
      filters_(channels_ / conv_.groups) {}

Tensor Im2col::padded(const Tensor& image, const Expr& fill) const {
  const Exprs margin = joined(joined({0}, Exprs(conv_.padding.begin(), conv_.padding.end())), {0});
  return pad(image, margin, margin, fill);
}

Expr Im2col::under_tap(const Tensor& padded, const Index& pixel, const Expr& group,
                       const Index& tap) const {
  const Index space = conv_.padded_position(part(pixel, 1), tap);
  const Expr entry = group * (padded.size(-1) / conv_.groups) + tap.back();
  return padded(joined(joined({pixel[0]}, space), {entry}));
}

Tensor Im2col::rows(Builder& b, const Tensor& image) const {
  return rows_of_padded(has_padding() ? b.emit(Copy(), {padded(image, 0)}) : image);
}

Tensor Im2col::rows_of_padded(const Tensor& padded) const {
  const Shape taps = joined(window_, {padded.size(-1) / conv_.groups});
  return compute({conv_.groups, element_count(pixels_), element_count(taps)}, [&](const Index& i) {
    return under_tap(padded, unflatten(i[1], pixels_), i[0], unflatten(i[2], taps));
  });
}

Tensor Im2col::columns(const Tensor& weight) const {
  const Shape taps = part(weight.shape(), 1);
  return compute({conv_.groups, filters_, element_count(taps)}, [&](const Index& i) {
    return weight(joined({i[0] * filters_ + i[1]}, unflatten(i[2], taps)));
  });
}

Tensor Im2col::image(Builder& b, const Value& products) const {
  return reshape(b.emit(transpose(products, 0, 1)), joined(pixels_, {channels_}));
}

Value with_channels_second(Builder& b, const Tensor& image, const Values& bias) {
  const Tensor y = move_axis(b.emit(image), image.rank() - 1, 1);
  if (bias.empty()) return b.emit(y);
  return b.emit(compute(y.shape(), [&](const Index& i) { return y(i) + widen(bias[0]({i[1]})); }));
}

}  // namespace flambeau
