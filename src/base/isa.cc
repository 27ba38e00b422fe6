#include "base/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

namespace flambeau {

#ifdef __x86_64__

namespace {

constexpr unsigned kAmxTiles = 1 << 24, kAmxProducts = 1 << 22 | 1 << 25;

struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// __builtin_cpu_supports would find no features on processors that are neither Intel's nor AMD's.
Registers cpuid(unsigned leaf, unsigned subleaf = 0) {
  Registers r;
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

}  // namespace

IsaExtensions host_extensions() {
  const Registers basic = cpuid(1), extended = cpuid(7);
  if (!has(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) ||
      !has(extended.ebx, bit_AVX2 | bit_BMI | bit_BMI2) || !has(cpuid(0x80000001).ecx, bit_LZCNT)) {
    return 0;
  }
  // XCR0 says which registers the operating system saves.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xE6, kTileState = 0x60000;
  unsigned saved = 0;  // NOLINT(misc-const-correctness): the instruction writes it.
  asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  if (!has(saved, kYmmState)) return 0;
  const unsigned newer = extended.eax >= 1 ? cpuid(7, 1).eax : 0;
  IsaExtensions found = kAvx2;
  if (has(newer, bit_AVXVNNI)) found |= kAvxVnni;
  if (!has(saved, kZmmState) ||
      !has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL)) {
    return found;
  }
  if (has(extended.ecx, bit_AVX512VNNI)) found |= kAvx512Vnni;
  if (has(newer, bit_AVX512BF16)) found |= kAvx512Bf16;
  if (has(saved, kTileState) && has(extended.edx, kAmxTiles | kAmxProducts)) found |= kAmx;
  return found | kAvx512;
}

bool request_amx() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // Older headers lack these.
  static const bool is_granted = [] {
    // Linux knows only of the registers. A virtual machine may hide some products on them.
    const unsigned features = cpuid(7).edx;
    if (has(features, kAmxTiles) && !has(features, kAmxProducts)) return false;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return is_granted;
}

#else

IsaExtensions host_extensions() {
  IsaExtensions found = kNeon;
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) found |= kDotProd;
  constexpr uint64_t kHasI8mm = 1 << 13;  // HWCAP2_I8MM, which old headers lack.
  if ((getauxval(AT_HWCAP2) & kHasI8mm) != 0) found |= kI8mm;
  return found;
}

bool request_amx() { return false; }

#endif

}  // namespace flambeau
