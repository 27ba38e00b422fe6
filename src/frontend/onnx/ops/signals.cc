// Fourier transforms and their windows. A complex tensor has a last axis of two here.
#include <cfloat>

#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

/// Input 0, whose last axis has either a real number or the two parts of a complex one.
Tensor signal_of(Operation& op, int64_t least_rank, int64_t most_rank = kAxes.most) {
  const Tensor x = widen(op.tensor(0, least_rank, most_rank));
  const int64_t parts = op.fixed(x.size(-1));
  require(parts == 1 || parts == 2, "expected a last axis of 1 or 2, got ", parts);
  return parts == 2 ? as_complex(x) : pick(x, x.rank() - 1, 0);
}

Tensor in_parts(Operation& op, const Tensor& z) {
  return cast(op.tensor(0).dtype(), is_complex(z.dtype()) ? as_real(z) : unsqueeze(z, z.rank()));
}

Outputs fourier_transform(Operation& op) {
  const Tensor x = signal_of(op, 2);
  const int64_t axis = checked_axis(
      op.has(2) ? op.integer(2) : op.integer("axis", op.opset() < 20 ? 1 : -2), x.rank() + 1);
  const bool is_inverse = op.flag("inverse"), is_one_sided = op.flag("onesided");
  const Expr length = op.has(1)                    ? checked_shape(op.b, {op.number(1)})[0]
                      : is_inverse && is_one_sided ? 2 * (x.size(axis) - 1)
                                                   : x.size(axis);
  op.b.assume(length > 0, "expected a transform of at least one point");
  return in_parts(op, op.aten(cat("fft_", is_inverse ? "i" : "", is_one_sided ? "r" : "", "fft"),
                              {{"self", x}, {"n", length}, {"dim", axis}}));
}

// Exporters write a phase as atan(imaginary / real), plus pi if the imaginary part is above zero
// and else minus pi. That needs two things of a bin. One that nearly cancels must not become 0 / 0,
// so the transform is in float64. And a real one must lean upwards, so that a negative number has
// the phase +pi that the model was trained with.
Outputs short_time_transform(Operation& op) {
  const Tensor given = op.tensor(0).rank() == 2 ? op.tensor(0) : signal_of(op, 3, 3);
  const Tensor x = cast(aten::widest(given.dtype()), given);
  const std::optional<Tensor> window =
      op.has(2) ? std::optional(cast(DType::F64, op.tensor(2, 1, 1))) : std::nullopt;
  const Expr length = window ? window->size(0) : op.has(3) ? op.integer(3) : x.size(1);
  if (op.has(3)) op.b.assume(eq(length, op.number(3)), "the window is not as long as a frame");
  const Tensor spectra = op.aten("stft", {{"self", x},
                                          {"n_fft", length},
                                          {"hop_length", checked_shape(op.b, {op.number(1)})[0]},
                                          {"window", window},
                                          {"onesided", op.flag("onesided", true)},
                                          {"return_complex", true}});
  const auto leaning_up = [](const Expr& z) {
    return complex(real(z), select(eq(imag(z), 0), double{FLT_MIN}, imag(z)));
  };
  return in_parts(op, transform(aten::transposed(spectra), leaning_up));
}

Tensor window(Operation& op, const char* name, const GivenArgs& more = {}) {
  return op.aten(name, joined({{"window_length", checked_shape(op.b, {op.number(0)})[0]},
                               {"periodic", op.flag("periodic", true)},
                               {"dtype", op.dtype("output_datatype", DType::F32)}},
                              more));
}

Outputs hamming_window(Operation& op) {
  const double alpha = op.opset() < 29 ? 25.0 / 46 : 0.54;
  return window(op, "hamming_window",
                {{"alpha", op.real("alpha", alpha)}, {"beta", op.real("beta", 1 - alpha)}});
}

}  // namespace

Converters signals() {
  return {
      {"DFT", fourier_transform},
      {"STFT", short_time_transform},
      {"HannWindow", [](Operation& op) { return window(op, "hann_window"); }},
      {"HammingWindow", hamming_window},
      {"BlackmanWindow", [](Operation& op) { return window(op, "blackman_window"); }},
  };
}

}  // namespace flambeau::onnx
