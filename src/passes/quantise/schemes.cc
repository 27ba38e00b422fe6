#include "passes/quantise/schemes.h"

namespace flambeau {
namespace {

constexpr int64_t kLongestBlock = 256;

struct Scheme {
  Quantisation name;
  std::string_view activations, weights;
  Rotation rotation = Rotation::None;
};

/// A scheme may have several rows, the fastest first. Its last row suits any target.
constexpr auto kSchemes = std::to_array<Scheme>({
    {Quantisation::Int16, "i16x2", "i16x2"},
    {Quantisation::Int8, "i16x2", "i8_as_i16x2"},
    {Quantisation::Int4, "i16x2", "i4_as_i16x2"},
    {Quantisation::W8A8, "i8x8", "i8x8", Rotation::Coarse},
    {Quantisation::W8A8, "u8x4", "i8x4", Rotation::Coarse},
    {Quantisation::W8A8, "u8x4", "i8x4_small_pairs", Rotation::Coarse},
    {Quantisation::W8A8, "i8x4", "i8x4", Rotation::Coarse},
    {Quantisation::W4A8, "i8x8", "normal4_as_i8x8", Rotation::Fine},
    {Quantisation::W4A8, "u8x4", "normal4_as_i8x4_small_pairs", Rotation::Fine},
    {Quantisation::W4A8, "i8x4", "normal4_as_i8x4", Rotation::Fine},
});

FormatPair formats_of(const Scheme& scheme) {
  const FormatPair formats{&number_format(scheme.activations), &number_format(scheme.weights),
                           scheme.rotation};
  return scheme.rotation == Rotation::Fine ? formats.storing(formats.weights->codes->name)
                                           : formats;
}

const DotInstruction* instruction_for(const FormatPair& formats, const Target& target) {
  const NumberFormat *left = formats.activations, *right = formats.weights;
  if (!left->element || !right->element) return nullptr;
  const DotInstruction* on_amx = target.find_dot({*left->element, *right->element, DotForm::Tile});
  return on_amx != nullptr ? on_amx
                           : target.find_dot({*left->element, *right->element, right->form});
}

bool is_on_amx(const FormatPair& formats, const Target& target) {
  const DotInstruction* instruction = instruction_for(formats, target);
  return instruction != nullptr && instruction->types.form == DotForm::Tile;
}

}  // namespace

int64_t FormatPair::block_for(int64_t depth) const {
  // Scaling a block's sums takes about as long as multiplying this many more elements.
  constexpr int64_t kCostOfBlock = 12;
  Ints lengths{256, 192, 160, 128, 96, 80, 64, 48, 32, 16};
  std::erase_if(
      lengths, [&](int64_t block) { return block > longest_block || block % block_multiple != 0; });
  return std::ranges::min(lengths, {}, [&](int64_t block) {
    return (depth + block - 1) / block * (block + kCostOfBlock);
  });
}

// A rotated block has no outliers, so a long one costs little precision.
FormatPair FormatPair::storing(std::string_view codes) const {
  return {activations, &weights->storing(codes), Rotation::Fine, kFinelyMixed, kLongestBlock};
}

FormatPair formats_for(Quantisation quantize, std::span<const Target> targets) {
  const Scheme* best = nullptr;
  int64_t most = 0;
  for (const Scheme& scheme : kSchemes) {
    if (scheme.name != quantize) continue;
    const int64_t served = std::ranges::count_if(targets, [&](const Target& t) {
      return instruction_for(formats_of(scheme), t) != nullptr;
    });
    if (served > most || most == 0) best = &scheme;
    most = std::max(most, served);
  }
  invariant(best != nullptr);
  FormatPair formats = formats_of(*best);
  const bool on_amx = !targets.empty() && is_on_amx(formats, targets[0]);
  // A tile register's row holds 64 bytes, and a shorter run takes as long.
  if (on_amx) formats.block_multiple = 64;
  // With sub-scales, a long block costs the weights no precision. On AMX, scaling a block's sums
  // takes as long as multiplying 128 elements.
  if (on_amx || formats.weights->codes != nullptr) formats.longest_block = kLongestBlock;
  return formats;
}

const NumberFormat* activations_for(const Encoding& weights) {
  if (weights.has_sums) return &number_format("u8x4");
  if (!weights.format->is_integer()) return &number_format("full");
  return weights.format->codes != nullptr ? weights.format->unpacked : weights.format;
}

double cost_of_product(const FormatPair& formats, const Target& target) {
  const DotInstruction* instruction = instruction_for(formats, target);
  if (instruction == nullptr) return 2;
  if (is_on_amx(formats, target)) return 0.1;  // About a third of its peak.
  // An instruction that only multiplies needs others to add up its products.
  const double steps = instruction->gives == DotInstruction::kNewSum     ? 1.1
                       : instruction->gives == DotInstruction::kProducts ? 1.4
                                                                         : 2.2;
  return steps / static_cast<double>(formats.weights->interleave);
}

}  // namespace flambeau
