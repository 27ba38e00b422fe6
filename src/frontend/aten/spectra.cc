// torch.fft, the short-time Fourier transform, and its windows.
#include <numbers>

#include "frontend/aten/checks.h"
#include "frontend/aten/families.h"
#include "frontend/aten/support/fourier.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

/// Which side of a transform holds only the frequencies up to n / 2 of its last axis.
enum class Halved : uint8_t { Neither, Result, Argument };
/// What the result is divided by. The order is PyTorch's.
enum class Divisor : uint8_t { One, RootOfCount, Count };

struct Transform {
  Direction direction;
  Halved halved;
  Divisor divisor;
  Ints axes;
  Shape lengths;  ///< Of the signal, along each of the axes.

  Tensor operator()(Builder& b, const Tensor& x) const {
    Tensor z = cast(complex_type(x.dtype()), x);
    const int64_t last = std::ssize(axes) - 1;
    const auto whole = [&](int64_t k, const Expr& kept) {
      const Shape shape = with(z.shape(), axes[k], lengths[k]);
      z = dft(b, compute(shape, [&](const Index& i) { return read_or(z, i, 0); }), axes[k],
              direction, kept);
    };
    if (halved == Halved::Result) whole(last, lengths.at(last) / 2 + 1);
    for (int64_t k = halved == Halved::Neither ? last : last - 1; k >= 0; --k) whole(k, lengths[k]);
    if (halved == Halved::Argument) {
      z = hermitian_dft(b, z, axes.at(last), direction, lengths[last]);
    }
    if (!is_complex(x.dtype()) && is_complex(z.dtype())) z = with_real_bins(z);
    if (divisor == Divisor::One) return z;
    const Expr count = cast(DType::F64, element_count(lengths));
    const Expr scale = 1 / (divisor == Divisor::Count ? count : sqrt(count));
    return transform(z, [&](const Expr& e) { return e * cast(real_type(e.type()), scale); });
  }

  /// A real signal's first and middle frequencies are real. Rounding noise in their imaginary part
  /// would turn a phase of pi into -pi.
  Tensor with_real_bins(const Tensor& z) const {
    return compute(z.shape(), [&](const Index& i) {
      Expr is_real = true;
      for (size_t k = 0; k < axes.size(); ++k) {
        is_real = is_real && (eq(i[axes[k]], 0) || eq(2 * i[axes[k]], lengths[k]));
      }
      const double zero = direction == Direction::Forward ? 0.0 : -0.0;
      return complex(real(z(i)), select(is_real, zero, imag(z(i))));
    });
  }
};

Divisor divisor_for(const std::string& norm, Direction direction) {
  require(norm == "backward" || norm == "forward" || norm == "ortho", "there is no norm ", norm);
  if (norm == "ortho") return Divisor::RootOfCount;
  return (norm == "forward") == (direction == Direction::Forward) ? Divisor::Count : Divisor::One;
}

/// `usual` is the number of axes to transform if the call names none. Zero means all of them.
Convert fourier(Direction direction, Halved halved, int64_t usual) {
  return [=](Builder& b, Args& args) {
    const Tensor x = args.tensor("self");
    Shape lengths = args.numbers(args.either({"n", "s"}));
    const int64_t count = usual != 0 ? usual : lengths.empty() ? x.rank() : std::ssize(lengths);
    require(count <= x.rank(), "expected at least ", count, " axes");
    const Ints axes =
        args.has("dim") ? args.ordered_axes("dim", x.rank()) : sequence(x.rank() - count, x.rank());
    lengths.resize(axes.size(), -1);
    for (size_t k = 0; k < axes.size(); ++k) {
      const bool is_half = halved == Halved::Argument && k + 1 == axes.size();
      if (lengths[k].is(-1)) lengths[k] = is_half ? 2 * (x.size(axes[k]) - 1) : x.size(axes[k]);
    }
    const Divisor divisor = divisor_for(args.text("norm", "backward"), direction);
    return Transform{direction, halved, divisor, axes, lengths}(b, x);
  };
}

/// The primitives that the torch.fft operators decompose into.
Results primitive_fourier(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Ints axes = args.ordered_axes("dim", x.rank());
  Shape lengths = picked(x.shape(), axes);
  const bool gives_real = args.has("last_dim_size");
  if (gives_real) lengths.at(lengths.size() - 1) = args.number("last_dim_size");
  const Halved halved = args.flag("onesided") ? Halved::Result : Halved::Neither;
  return Transform{args.flag("forward", !gives_real) ? Direction::Forward : Direction::Inverse,
                   gives_real ? Halved::Argument : halved,
                   static_cast<Divisor>(args.integer("normalization")), axes, lengths}(b, x);
}

Convert shift_spectrum(int64_t sign) {
  return [=](Builder& b, Args& args) -> Results {
    const Tensor x = args.tensor("self");
    if (x.rank() == 0) return x;
    const Ints axes = args.has("dim") ? args.ordered_axes("dim", x.rank()) : every_axis(x);
    const auto shift = [&](int64_t axis) { return Arg{x.size(axis) / 2 * sign}; };
    const auto named = [](int64_t axis) { return Arg{Expr(axis)}; };
    return convert_as(
        "roll", b,
        {{"self", {x}}, {"shifts", {mapped(axes, shift)}}, {"dims", {mapped(axes, named)}}});
  };
}

Convert frequencies(bool is_one_sided) {
  return [=](Builder&, Args& args) {
    const Expr n = args.number("n");
    const DType dtype = args.result_dtype(DType::F32);
    const Expr step = cast(widened(dtype), 1 / (cast(DType::F64, n) * args.real("d", 1)));
    return compute({is_one_sided ? n / 2 + 1 : n}, [&](const Index& i) {
      return cast(dtype, as(step, select(is_one_sided || 2 * i[0] < n, i[0], i[0] - n)) * step);
    });
  };
}

/// What `stft` and `istft` share.
struct Framing {
  Framing(Builder& b, Args& args, DType dtype)
      : n(args.number("n_fft")),
        hop(args.number("hop_length", n / 4)),
        length(args.number("win_length", n)),
        window(full({length}, cast(real_type(dtype), 1))),
        is_normalised(args.flag("normalized")) {
    b.assume(hop > 0 && 0 < length && length <= n, "expected a hop, and a window within n_fft");
    if (args.has("window")) window = with_shape(b, args.tensor("window"), {length});
    window = b.emit(pad(window, {margin()}, {n - length - margin()}, 0));
  }

  Expr margin() const { return (n - length) / 2; }

  Expr n, hop, length;
  Tensor window;  ///< Centred among the n points of a frame.
  bool is_normalised;
};

Results short_time_transform(Builder& b, Args& args) {
  const Tensor given = args.tensor("self");
  const Framing f(b, args, given.dtype());
  Tensor x = at_least(2, given);
  const auto pad_by = [&](const Expr& amount, const std::string& mode) {
    x = convert_as("pad", b,
                   {{"self", {x}}, {"pad", {std::vector<Arg>(2, {amount})}}, {"mode", {mode}}})
            .tensor();
  };
  const std::string mode = args.text("pad_mode", "reflect");
  if (args.flag("center", args.overload() == "center")) pad_by(f.n / 2, mode);
  const bool aligns = args.flag("align_to_window");
  const Expr span = aligns ? f.length : f.n, frames = (x.size(1) - span) / f.hop + 1;
  b.assume(span <= x.size(1), "a frame of {} does not fit in {} samples", {span, x.size(1)});
  if (aligns) x = pad(x, {0, f.margin()}, {0, f.n}, 0);
  // Frames overlap, so a signal that is computed, or padded, is stored first.
  x = b.emit(Copy(), {x});
  const Tensors in = promoted({x, f.window});
  const bool of_reals = !is_complex(in[0].dtype());
  const Tensor windowed = compute({x.size(0), f.n, frames}, [&](const Index& i) {
    return in[0]({i[0], i[2] * f.hop + i[1]}) * in[1]({i[1]});
  });
  Tensor y = Transform{Direction::Forward,
                       args.flag("onesided", of_reals) ? Halved::Result : Halved::Neither,
                       f.is_normalised ? Divisor::RootOfCount : Divisor::One,
                       {1},
                       {f.n}}(b, windowed);
  if (given.rank() == 1) y = squeeze(y, {0});
  return args.flag("return_complex", !of_reals) ? y : as_real(y);
}

Results inverse_short_time_transform(Builder& b, Args& args) {
  constexpr double kLeastEnvelope = 1e-11;
  const Tensor given = args.tensor("self"), z = at_least(3, given);
  const Framing f(b, args, z.dtype());
  b.assume(z.size(2) > 0, "expected at least one frame");
  const bool gives_complex = args.flag("return_complex");
  args.ignore("onesided");  // The number of frequencies implies it, as the export has checked.
  const Tensor frames = b.emit(Transform{Direction::Inverse,
                                         gives_complex ? Halved::Neither : Halved::Argument,
                                         f.is_normalised ? Divisor::RootOfCount : Divisor::Count,
                                         {1},
                                         {f.n}}(b, z));
  const Expr covered = f.n + f.hop * (z.size(2) - 1),
             start = args.flag("center", true) ? f.n / 2 : 0;
  const Expr length = args.number("length", covered - 2 * start),
             known = min(length, covered - start);
  // Overlap-add: sums `term(offset in frame, frame)` over the frames that contain a sample.
  const auto overlap = [&](const Expr& sample, const Binary& term) {
    return reduce_over(Combiner::Sum, {ceil_div(f.n, f.hop)}, [&](const Index& k) {
      const Expr frame = (start + sample) / f.hop - k[0],
                 place = (start + sample) % f.hop + k[0] * f.hop;
      return guard(in_range(frame, z.size(2)) && place < f.n, term(place, frame), 0);
    });
  };
  const Tensor envelope = b.emit(compute({known}, [&](const Index& i) {
    return overlap(i[0], [&](const Expr& place, const Expr&) { return square(f.window({place})); });
  }));
  check_all(b, transform(envelope, [&](const Expr& e) { return !(abs(e) < kLeastEnvelope); }),
            "istft: the windows leave a sample uncovered");
  const Tensor signal = b.emit(compute({z.size(0), known}, [&](const Index& i) {
    const auto term = [&](const Expr& place, const Expr& frame) {
      return frames({i[0], place, frame}) * cast(frames.dtype(), f.window({place}));
    };
    return overlap(i[1], term) / cast(frames.dtype(), envelope({i[1]}));
  }));
  const Tensor y = pad(signal, {0, 0}, {0, length - known}, 0);
  return given.rank() == 2 ? squeeze(y, {0}) : y;
}

/// `shape` takes a position that runs from 0 to 1 over one period.
Convert window(const std::function<Expr(Args&, const Expr&)>& shape) {
  return [=](Builder&, Args& args) {
    const Expr n = args.number("window_length"), period = args.flag("periodic", true) ? n : n - 1;
    const DType dtype = args.dtype().value_or(DType::F32);
    return compute({n}, [&](const Index& i) {
      const Expr position = cast(DType::F64, i[0]) / cast(DType::F64, period);
      return cast(dtype, select(eq(n, 1), 1, shape(args, position)));
    });
  };
}

Expr wave(const Expr& periods) { return call("cos", {2 * std::numbers::pi * periods}); }

Expr kaiser(Args& args, const Expr& t) {
  const double beta = args.real("beta", 12);
  return call("i0", {beta * sqrt(max(1 - square(2 * t - 1), 0))}) / call("i0", {beta});
}

}  // namespace

Converters spectra() {
  using enum Direction;
  using enum Halved;
  using E = const Expr&;
  return {
      {"fft_fft", fourier(Forward, Neither, 1)},
      {"fft_fft2", fourier(Forward, Neither, 2)},
      {"fft_fftn", fourier(Forward, Neither, 0)},
      {"fft_ifft", fourier(Inverse, Neither, 1)},
      {"fft_ifft2", fourier(Inverse, Neither, 2)},
      {"fft_ifftn", fourier(Inverse, Neither, 0)},
      {"fft_rfft", fourier(Forward, Result, 1)},
      {"fft_rfft2", fourier(Forward, Result, 2)},
      {"fft_rfftn", fourier(Forward, Result, 0)},
      {"fft_ihfft", fourier(Inverse, Result, 1)},
      {"fft_ihfft2", fourier(Inverse, Result, 2)},
      {"fft_ihfftn", fourier(Inverse, Result, 0)},
      {"fft_hfft", fourier(Forward, Argument, 1)},
      {"fft_hfft2", fourier(Forward, Argument, 2)},
      {"fft_hfftn", fourier(Forward, Argument, 0)},
      {"fft_irfft", fourier(Inverse, Argument, 1)},
      {"fft_irfft2", fourier(Inverse, Argument, 2)},
      {"fft_irfftn", fourier(Inverse, Argument, 0)},
      {"_fft_c2c _fft_r2c _fft_c2r", primitive_fourier},
      {"fft_fftshift", shift_spectrum(1)},
      {"fft_ifftshift", shift_spectrum(-1)},
      {"fft_fftfreq", frequencies(false)},
      {"fft_rfftfreq", frequencies(true)},
      {"stft", short_time_transform},
      {"istft", inverse_short_time_transform},
      {"hann_window", window([](Args&, E t) { return 0.5 - 0.5 * wave(t); })},
      {"hamming_window", window([](Args& args, E t) {
         return args.real("alpha", 0.54) - args.real("beta", 0.46) * wave(t);
       })},
      {"blackman_window",
       window([](Args&, E t) { return 0.42 - 0.5 * wave(t) + 0.08 * wave(2 * t); })},
      {"bartlett_window", window([](Args&, E t) { return 1 - abs(2 * t - 1); })},
      {"kaiser_window", window(kaiser)},
  };
}

}  // namespace flambeau::aten
