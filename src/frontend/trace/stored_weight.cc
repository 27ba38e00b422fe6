#include "frontend/trace/stored_weight.h"

#include <numeric>

#include "loops/views.h"

namespace flambeau {

Value StoredWeight::dequantise(Builder& b, Tensors parts) const {
  // The sum of a longer block of bytes might not fit an int16. Its scale is repeated instead.
  constexpr int64_t kLongestStoredBlock = 128;
  const bool is_float8 = codes == "fp8";
  const int64_t rounded = constant(ceil_div(depth, kPanelWidth)) * kPanelWidth;
  const Encoding encoding{.format = &number_format(is_float8 ? "f32" : "i16x2").storing(codes),
                          .block = std::gcd(block >= depth ? rounded : block, kLongestStoredBlock),
                          .super_block = super_block,
                          .has_zeros = has_zeros};
  require(encoding.block % kPanelWidth == 0 && parts.size() >= 2, "expected codes in blocks of 16");
  const Tensor bytes = cast(DType::I32, parts[0]);
  const int64_t last = bytes.rank() - 1, in_byte = encoding.format->bits() == 4 ? 2 : 1;
  const Tensor integers = compute(with(bytes.shape(), last, depth), [&](const Index& i) {
    const Expr byte = bytes(with(i, last, i[last] / in_byte));
    const Expr code = in_byte == 1 ? byte : byte >> cast(DType::I32, i[last] % 2 * 4) & 15;
    return cast(DType::I8, code - bias);
  });
  parts[0] = padded_to_multiple(integers, encoding.block);
  if (is_float8) {
    parts[1] = transform(widen(parts[1]), [](const Expr& e) { return e * Codes::kFloat8Unit; });
  }
  const int64_t repeated = block == encoding.block ? 0 : (has_zeros ? 2 : 1);
  for (Tensor& x : std::span(parts).subspan(1, repeated)) {
    x = compute(with(x.shape(), last, parts[0].size(last) / encoding.block), [&](const Index& i) {
      return x(with(i, last, min(i[last] * encoding.block / block, x.size(last) - 1)));
    });
  }
  return b.emit(Dequantise{encoding, last, depth, DType::F32, Rotation::None, is_reordered}, parts);
}

}  // namespace flambeau
