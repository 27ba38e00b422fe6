#include "base/target.h"

#include <algorithm>
#include <cstdlib>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {
namespace {

constexpr DotTypes kShorts{DType::I16, DType::I16}, kBfloats{DType::BF16, DType::BF16};
constexpr DotTypes kMixedBytes{DType::U8, DType::I8}, kSignedBytes{DType::I8, DType::I8};
constexpr DotTypes kSmallPairs{DType::U8, DType::I8, DotForm::SmallPairs};
constexpr DotTypes kTwoRows{DType::I8, DType::I8, DotForm::TwoRows};

Target x86(const char* name, const std::string& features, IsaExtensions needs,
           std::vector<DotInstruction> dots) {
  const bool is_wide = (needs & kAvx512) != 0;
  return {.name = name,
          .processor = is_wide ? "x86-64-v4" : "x86-64-v3",
          .features = features,
          .needs = needs | kAvx2,
          .vector_bytes = is_wide ? 64 : 32,
          .vector_registers = is_wide ? 32 : 16,
          .l1_bytes = 32 << 10,
          .l2_bytes = (is_wide ? 1024 : 512) << 10,
          .dots = std::move(dots)};
}

Target arm(const char* name, const char* features, IsaExtensions needs,
           std::vector<DotInstruction> dots) {
  return {.name = name,
          .processor = "generic",
          .features = features,
          .needs = needs | kNeon,
          .vector_bytes = 16,
          .vector_registers = 32,
          .l1_bytes = 64 << 10,
          .l2_bytes = 1024 << 10,
          .dots = std::move(dots)};
}

DotInstruction tensor_cores(DType factors, std::string_view instruction) {
  return {{factors, factors, DotForm::Tile}, 32, instruction};
}

/// The same target, with AMX too.
Target with_amx(Target target, const char* name) {
  target.name = name;
  target.features = "+amx-tile,+amx-int8,+amx-bf16," + target.features;
  target.needs |= kAmx;
  target.dots.insert(target.dots.begin(),
                     {{{DType::BF16, DType::BF16, DotForm::Tile}, 16, "llvm.x86.tdpbf16ps"},
                      {{DType::U8, DType::I8, DotForm::Tile}, 16, "llvm.x86.tdpbusd"}});
  return target;
}

/// The most capable first.
std::vector<Target> make_targets() {
  using enum DotInstruction::Gives;
  // A target with this instruction also needs the feature `fast-dpwssd`. Without that, LLVM splits
  // the instruction into a multiply and an add.
  const DotInstruction vpdpwssd{kShorts, 16, "llvm.x86.avx512.vpdpwssd.512"};
  const DotInstruction vpdpbusd{kMixedBytes, 16, "llvm.x86.avx512.vpdpbusd.512"};
  const DotInstruction sdot{kSignedBytes, 4, "llvm.aarch64.neon.sdot"};
  const Target v4_bf16 = x86(
      "x86-64-v4-bf16", "+avx512vnni,+fast-dpwssd,+avx512bf16", kAvx512 | kAvx512Vnni | kAvx512Bf16,
      {vpdpwssd, vpdpbusd, {kBfloats, 16, "llvm.x86.avx512bf16.dpbf16ps.512"}});
  const Target v3 = x86("x86-64-v3", "", kAvx2,
                        {{kShorts, 8, "llvm.x86.avx2.pmadd.wd", kProducts},
                         {kSmallPairs, 8, "llvm.x86.avx2.pmadd.ub.sw", kPairs}});
  return {
      with_amx(v4_bf16, "x86-64-v4-amx"),
      v4_bf16,
      x86("x86-64-v4-vnni", "+avx512vnni,+fast-dpwssd", kAvx512 | kAvx512Vnni,
          {vpdpwssd, vpdpbusd}),
      x86("x86-64-v4", "", kAvx512,
          {{kShorts, 16, "llvm.x86.avx512.pmaddw.d.512", kProducts},
           {kSmallPairs, 16, "llvm.x86.avx512.pmaddubs.w.512", kPairs}}),
      with_amx(v3, "x86-64-v3-amx"),  // Lets the tests emulate AMX on any machine.
      x86("x86-64-v3-vnni", "+avxvnni,+fast-dpwssd", kAvxVnni,
          {{kShorts, 8, "llvm.x86.avx512.vpdpwssd.256"},
           {kMixedBytes, 8, "llvm.x86.avx512.vpdpbusd.256"}}),
      v3,
      arm("aarch64-i8mm", "+neon,+dotprod,+i8mm", kDotProd | kI8mm,
          {{kTwoRows, 2, "llvm.aarch64.neon.smmla"}, sdot}),
      arm("aarch64-dotprod", "+neon,+dotprod", kDotProd, {sdot}),
      arm("aarch64", "+neon", kNeon, {}),
      {.name = "cuda",
       .vector_bytes = 16,
       .dots = {tensor_cores(DType::F16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
                tensor_cores(DType::BF16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
                tensor_cores(DType::F32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")},
       .backend = Backend::Cuda},
      {.name = "opencl", .backend = Backend::OpenCl},
  };
}

const std::vector<Target>& known_targets() {
  static const std::vector<Target> targets = make_targets();
  return targets;
}

/// Null for a name that is not known.
const Target* find_target(std::string_view name) {
  const auto found = std::ranges::find(known_targets(), name, &Target::name);
  return found == known_targets().end() ? nullptr : &*found;
}

/// Whether this processor has what the target needs, apart from `assumed`.
bool has_extensions(const Target& target, IsaExtensions assumed = 0) {
  static const IsaExtensions present = host_extensions();
  static const IsaExtensions allowed = [] {
    const char* const cap = std::getenv("FLAMBEAU_TEST_CPU");  // See docs/testing.md.
    const Target* best = cap == nullptr ? nullptr : find_target(cap);
    return best == nullptr ? ~0U : best->needs;
  }();
  return !target.is_gpu() && (target.needs & ~((present | assumed) & allowed)) == 0;
}

/// The targets that a name stands for. Linux may refuse AMX, so "host" names the next one too.
std::vector<std::string> resolve(const std::string& name) {
  if (find_target(name) != nullptr) return {name};
  if (name != "host") {
    throw UnsupportedError(
        cat("unknown target '", name, "': use host, ",
            join(known_targets(), ", ", [](const Target& t) { return t.name; })));
  }
  std::vector<std::string> names;
  for (const Target& target : known_targets()) {
    if (!has_extensions(target)) continue;
    if (!target.has_amx()) return joined(names, {target.name});
    if (names.empty()) names.push_back(target.name);
  }
  throw UnsupportedError("this processor lacks AVX2 and FMA (x86-64-v3)");
}

}  // namespace

const DotInstruction* Target::find_dot(DotTypes types) const {
  for (const DotInstruction& instruction : dots) {
    if (instruction.types == types) return &instruction;
  }
  // An instruction for arbitrary bytes also handles the SmallPairs form.
  return types.form == DotForm::SmallPairs ? find_dot({types.left, types.right}) : nullptr;
}

std::vector<Target> parse_targets(std::string_view list) {
  std::vector<std::string> names;
  for (const std::string& name : split_text(list, ',')) names = joined(names, resolve(name));
  std::vector<Target> targets = known_targets();
  std::erase_if(targets, [&](const Target& target) { return !contains(names, target.name); });
  if (targets.size() > 1 && targets.back().is_gpu()) {
    throw UnsupportedError(cat("the target ", targets.back().name,
                               " lays its weights out in its own way, and cannot share a file"));
  }
  return targets;
}

Backend backend_of(std::string_view name) {
  const Target* target = find_target(name);
  return target == nullptr ? Backend::Cpu : target->backend;
}

// Linux has the last word on AMX, and the tests' emulator answers for it.
bool host_supports(std::string_view name) {
  const Target* target = find_target(name);
  return target != nullptr && has_extensions(*target, kAmx) &&
         (!target->has_amx() || request_amx());
}

}  // namespace flambeau
