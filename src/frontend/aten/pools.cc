// Maxima and means over windows of the last axes.
#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

/// One axis of a pool: the taps of the window at `i` are `first(i) + k * step`, for k below
/// `taps(i)`.
struct Sweep {
  Expr count;
  Unary first, taps;
  int64_t step = 1;
  Expr before = 0, after = 0;  ///< The padding.
};

using Sweeps = std::vector<Sweep>;
using MakeSweeps = Sweeps (*)(Builder&, Args&, const Shape& space);

Sweeps sliding(Builder& b, Args& args, const Shape& space) {
  const int64_t axes = std::ssize(space);
  const Ints window = args.per_axis("kernel_size", axes),
             strides = args.per_axis("stride", axes, window);
  const Ints dilations = args.per_axis("dilation", axes, {1});
  // PyTorch pads both ends alike. ONNX gives `padding_after` too.
  const bool is_uneven = args.has("padding_after");
  const Ints even = is_uneven ? Ints() : args.per_axis("padding", axes, {0});
  const Exprs before = is_uneven ? args.numbers("padding") : Exprs(even.begin(), even.end());
  const Exprs after = is_uneven ? args.numbers("padding_after") : before;
  return mapped(sequence(0, axes), [&](int64_t d) {
    const int64_t stride = strides[d], taps = window[d];
    const Expr& margin = before.at(d);
    const Expr room = space[d] + margin + after.at(d) - (taps - 1) * dilations[d] - 1;
    // Rounding up may add a window, if it starts inside the data.
    const Expr count = args.flag("ceil_mode")
                           ? min(ceil_div(room, stride), (space[d] + margin - 1) / stride) + 1
                           : room / stride + 1;
    b.assume(count > 0 && space[d] > 0, "the window is larger than the data");
    return Sweep{count,
                 [=](const Expr& i) { return i * stride - margin; },
                 [=](const Expr&) { return taps; },
                 dilations[d],
                 margin,
                 after[d]};
  });
}

Sweeps adaptive(Builder& b, Args& args, const Shape& space) {
  const Shape counts = args.numbers("output_size");
  b.assume(element_count(space) > 0 || eq(element_count(counts), 1), "cannot pool no elements");
  return mapped(sequence(0, std::ssize(space)), [&](int64_t d) {
    const Expr &count = counts.at(counts.size() == 1 ? 0 : d), &size = space[d];
    const auto first = [=](const Expr& i) { return i * size / count; };
    return Sweep{count, first,
                 [=](const Expr& i) { return ceil_div((i + 1) * size, count) - first(i); }};
  });
}

class Pool {
 public:
  Pool(Builder& b, Args& args, int64_t axes, MakeSweeps make)
      : x_(args.tensor("self")),
        leading_(x_.rank() - axes),
        space_(part(x_.shape(), leading_)),
        sweeps_(make(b, args, space_)) {}

  Tensor maximum() const {
    return cast(x_.dtype(), each([&](const Index& i) { return peak(i); }));
  }

  /// The index of the first maximum, or of the last NaN if there is one.
  Tensor place_of_maximum() const {
    return each([&](const Index& i) {
      const Expr best = peak(i);
      const auto find = [&](Combiner combiner, const Unary& test) {
        const Expr none = identity(combiner, DType::I64);
        return over_window(
            combiner, i, none,
            [&](const Index& at) { return cast(DType::I64, flatten(part(at, leading_), space_)); },
            test);
      };
      return select(is_nan(best), find(Combiner::Max, is_nan),
                    find(Combiner::Min, [&](const Expr& e) { return eq(e, best); }));
    });
  }

  Tensor average(bool counts_padding, const std::optional<Expr>& divisor) const {
    return each([&](const Index& i) {
      const Expr total = over_window(Combiner::Sum, i, 0, widen(x_));
      Expr count = 1;
      for (size_t d = 0; d < sweeps_.size(); ++d) {
        const Sweep& sweep = sweeps_[d];
        const auto taps_before = [&](const Expr& edge) {
          return ceil_div(edge - sweep.first(i[leading_ + d]), sweep.step);
        };
        count = count * (counts_padding ? min(sweep.taps(i[leading_ + d]),
                                              taps_before(space_[d] + sweep.after))
                                        : min(sweep.taps(i[leading_ + d]), taps_before(space_[d])) -
                                              max(taps_before(0), 0));
      }
      const Expr n = as(total, divisor.value_or(count));
      return cast(x_.dtype(), is_float(total.type())
                                  ? total / n
                                  : select(ne(total < 0, n < 0), -(-total / n), total / n));
    });
  }

 private:
  Tensor each(const Formula& formula) const {
    return compute(joined(part(x_.shape(), 0, leading_),
                          mapped(sweeps_, [](const Sweep& sweep) { return sweep.count; })),
                   formula);
  }

  Expr peak(const Index& i) const {
    return over_window(Combiner::Max, i, identity(Combiner::Max, widened(x_.dtype())), widen(x_));
  }

  /// Combines `term` over the taps that are inside the data and whose elements pass `test`.
  Expr over_window(Combiner combiner, const Index& i, const Expr& none, const Formula& term,
                   const Unary& test = {}) const {
    const Ints axes = sequence(0, std::ssize(sweeps_));
    return reduce_over(
        combiner, mapped(axes, [&](int64_t d) { return sweeps_[d].taps(i[leading_ + d]); }),
        [&](const Index& k) {
          Index at = part(i, 0, leading_);
          Expr inside = true;
          for (const int64_t d : axes) {
            inside = inside && in_range(at.emplace_back(sweeps_[d].first(i[leading_ + d]) +
                                                        k[d] * sweeps_[d].step),
                                        space_[d]);
          }
          return test ? select(inside && test(widen(read_or(x_, at, 0))), term(at), none)
                      : guard(inside, term(at), none);
        });
  }

  Tensor x_;
  int64_t leading_;
  Shape space_;
  Sweeps sweeps_;
};

Convert max_pool(int64_t axes, MakeSweeps make) {
  return [=](Builder& b, Args& args) {
    const Pool pool(b, args, axes, make);
    return args.result_count() == 1 ? Tensors{pool.maximum()}
                                    : Tensors{pool.maximum(), pool.place_of_maximum()};
  };
}

Convert average_pool(int64_t axes, MakeSweeps make) {
  return [=](Builder& b, Args& args) {
    const std::optional<Expr> divisor = args.has("divisor_override")
                                            ? std::optional(args.number("divisor_override"))
                                            : std::nullopt;
    return Pool(b, args, axes, make).average(args.flag("count_include_pad", true), divisor);
  };
}

}  // namespace

Converters pools() {
  return {
      {"max_pool1d max_pool1d_with_indices", max_pool(1, sliding)},
      {"max_pool2d max_pool2d_with_indices", max_pool(2, sliding)},
      {"max_pool3d max_pool3d_with_indices", max_pool(3, sliding)},
      {"adaptive_max_pool1d", max_pool(1, adaptive)},
      {"adaptive_max_pool2d", max_pool(2, adaptive)},
      {"adaptive_max_pool3d", max_pool(3, adaptive)},
      {"avg_pool1d", average_pool(1, sliding)},
      {"avg_pool2d", average_pool(2, sliding)},
      {"avg_pool3d", average_pool(3, sliding)},
      {"adaptive_avg_pool1d", average_pool(1, adaptive)},
      {"adaptive_avg_pool2d _adaptive_avg_pool2d", average_pool(2, adaptive)},
      {"adaptive_avg_pool3d _adaptive_avg_pool3d", average_pool(3, adaptive)},
  };
}

}  // namespace flambeau::aten
