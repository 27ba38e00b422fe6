// What NVRTC gives a program without being asked, and the PTX instructions that ours use.
// modules.cc turns `asm("a.b %0, %1;" ...)` into `a_b(first, second)`.
#pragma once

#include <math.h>
#include <string.h>

#include "threads.h"

#undef INFINITY
#undef NAN
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared")))
#define blockIdx emulator::block_index
#define threadIdx emulator::thread_index
#define __syncthreads emulator::wait_for_block

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

/// A GPU faults where the address of a vector is not a multiple of its size.
template <int kBytes>
struct alignas(kBytes) Vector {
  Vector() = default;
  Vector(const Vector& other) { *this = other; }
  [[gnu::noinline]] void operator=(const Vector& other) {
    const volatile unsigned long addresses = (unsigned long)this | (unsigned long)&other;
    if (addresses % kBytes != 0) emulator::fault("a misaligned vector");
    __builtin_memcpy(bytes, other.bytes, kBytes);
  }

  char bytes[kBytes];
};
using uint1 = Vector<4>;
using uint2 = Vector<8>;
using uint4 = Vector<16>;

template <class T>
auto __shfl_xor_sync(unsigned members, T given, int mask) {
  auto value = +given;  // There is none for narrow integers.
  if (members != ~0U || mask < 0 || mask >= 32) emulator::fault("a shuffle of some lanes");
  emulator::LaneData* lanes = emulator::lanes_of_warp();
  __builtin_memcpy(&lanes[threadIdx.x % 32], &value, sizeof value);
  emulator::wait_for_warp();
  __builtin_memcpy(&value, &lanes[threadIdx.x % 32 ^ mask], sizeof value);
  return value;
}

inline void cvt_f32_f16(float& to, unsigned short from) { to = __builtin_bit_cast(_Float16, from); }
inline void cvt_rn_f16_f32(unsigned short& to, float from) {
  to = __builtin_bit_cast(unsigned short, (_Float16)from);
}

inline float f16_in(int word, int half) {
  return __builtin_bit_cast(_Float16, (unsigned short)(word >> 16 * half));
}
inline float bf16_in(int word, int half) {
  return __int_as_float((unsigned)word >> 16 * half << 16);
}
inline float tf32_in(int word, int) { return __int_as_float(word & ~0x1FFF); }

/// As the PTX manual lays out the fragments of m16n8k16 and m16n8k8. Lane 4g + t has the words t
/// and t + 4 along K: of the rows g and g + 8 of A, and of the column g of B. It has the columns 2t
/// and 2t + 1 of those two rows of C and D.
template <float (*element)(int word, int which), int kInWord>
[[gnu::noinline]] void mma(float& d0, float& d1, float& d2, float& d3, int a0, int a1, int a2,
                           int a3, int b0, int b1, float c0, float c1, float c2, float c3) {
  emulator::LaneData* lanes = emulator::lanes_of_warp();
  const int lane = threadIdx.x % 32, words[] = {a0, a2, a1, a3, b0, b1};
  for (int i = 0; i < 12; ++i) lanes[lane][i] = i % 2 < kInWord ? element(words[i / 2], i % 2) : 0;
  emulator::wait_for_warp();
  const auto product = [&](int lower, int second) {
    const emulator::LaneData *row = lanes + lane / 4 * 4,
                             *column = lanes + (lane % 4 * 2 + second) * 4;
    float sum = 0;
    for (int t = 0; t < 4; ++t) {
      for (int i = 0; i < 4; ++i) sum += row[t][4 * lower + i] * column[t][8 + i];
    }
    return sum;
  };
  d0 = c0 + product(0, 0);
  d1 = c1 + product(0, 1);
  d2 = c2 + product(1, 0);
  d3 = c3 + product(1, 1);
}
#define mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 mma<f16_in, 2>
#define mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 mma<bf16_in, 2>
#define mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32 mma<tf32_in, 1>

template <auto kKernel, class... Params, size_t... kPositions>
void unpack(const long* arguments, std::index_sequence<kPositions...>) {
  kKernel(__builtin_bit_cast(Params, arguments[kPositions])...);
}
template <auto kKernel, class... Params>
constexpr emulator::HostKernel describe(void (*)(Params...), int threads) {
  const auto run = [](const long* arguments) {
    unpack<kKernel, Params...>(arguments, std::index_sequence_for<Params...>());
  };
  return {run, sizeof...(Params), threads};
}

__shared__ __attribute__((used)) char so_that_the_section_exists;
extern "C" char __start_shared[], __stop_shared[];
extern "C" void spoil_shared_memory() {
  __builtin_memset(__start_shared, 0xFF, __stop_shared - __start_shared);
}
