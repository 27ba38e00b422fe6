#include "codegen/gpu/prelude.h"

#include "base/text.h"
#include "codegen/gpu/soft_float.h"
#include "special_functions_text.h"

namespace flambeau {
namespace {

constexpr const char* kCuda = R"c(
// Without the 1, the assembler spills registers to fit more blocks on a processor.
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1)
#define FUNCTION static __device__
#define GLOBAL
#define SHARED __shared__ __align__(16)
#define BLOCK blockIdx.x
#define THREAD threadIdx.x
#define BARRIER __syncthreads()
#define GLOBAL_BARRIER __syncthreads()
#define UNROLLED _Pragma("unroll")
#define as_int __float_as_int
#define as_uint __float_as_uint
#define as_ulong __double_as_longlong
#define as_long __double_as_longlong
#define as_float __int_as_float
#define as_double __longlong_as_double
#define INFINITY as_float(0x7F800000)
#define NAN as_float(0x7FC00000)
#define DBL_EPSILON 2.220446049250313e-16
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

FUNCTION float from_f16(ushort bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
FUNCTION ushort to_f16(float x) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

template <class Vector> FUNCTION void load_wide(void* own, const void* memory) {
  const Vector loaded = *(const Vector*)memory;
  memcpy(own, &loaded, sizeof loaded);
}
template <class Vector> FUNCTION void store_wide(void* memory, const void* own) {
  Vector stored;
  memcpy(&stored, own, sizeof stored);
  *(Vector*)memory = stored;
}

KERNEL(256) void strided_copy(char* to, const char* from, const long* axes, long rank, long count,
                              long bytes, char* scratch, long first_task) {
  long rest = (first_task + BLOCK) * 256 + THREAD;
  if (rest >= count) return;
  for (const long* axis = axes + 3 * (rank - 1); axis >= axes; rest /= axis[0], axis -= 3) {
    to += rest % axis[0] * axis[1];
    from += rest % axis[0] * axis[2];
  }
  if (bytes == 1) *to = *from;
  if (bytes == 2) *(short*)to = *(const short*)from;
  if (bytes == 4) *(int*)to = *(const int*)from;
  if (bytes == 8) *(long*)to = *(const long*)from;
}
)c";

// UNROLLED is empty, since OpenCL compilers unroll the loops that need it by themselves.
constexpr const char* kOpenCl = R"c(
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1)))
#define FUNCTION static
#define GLOBAL __global
#define SHARED __local
#define BLOCK get_group_id(0)
#define THREAD get_local_id(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define GLOBAL_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define UNROLLED

FUNCTION float from_f16(ushort bits) { return vload_half(0, (const half*)&bits); }
FUNCTION ushort to_f16(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half*)&bits);
  return bits;
}
)c";

// These must agree with expr/fold.cc.
constexpr const char* kCommon = R"c(
FUNCTION float from_bf16(ushort bits) { return as_float((int)((uint)bits << 16)); }
FUNCTION ushort to_bf16(float x) {
  const uint bits = as_int(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#define FLOOR_DIVISION(T)                                                       \
  FUNCTION T floor_div_##T(T a, T b) {                                          \
    if (b == 0 || b == -1) return b == 0 ? 0 : (T)(0 - (u##T)a);                \
    return a / b - (a % b != 0 && (a < 0) != (b < 0));                          \
  }                                                                             \
  FUNCTION T floor_mod_##T(T a, T b) {                                          \
    const T rest = b == 0 || b == -1 ? 0 : a % b;                               \
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                \
  }
FLOOR_DIVISION(int)
FLOOR_DIVISION(long)
#define log_gamma lgamma
)c";

constexpr const char* kInSingles = R"c(
#define double float
#undef DBL_EPSILON
#define DBL_EPSILON FLT_EPSILON
)c";

}  // namespace

std::string prelude(Backend backend, bool with_special_functions, bool soft_float) {
  const char* special = with_special_functions ? kSpecialFunctionsText : "";
  if (backend == Backend::Cuda) return cat(kCuda, kCommon, special);
  if (soft_float) {
    return cat(kOpenCl, kCommon, kInSingles, special, "#undef double", kSoftFloatText);
  }
  return cat("#pragma OPENCL EXTENSION cl_khr_fp64 : enable", kOpenCl, kCommon, special);
}

bool is_built_in(std::string_view function) {
  return std::string_view(kSpecialFunctionsText).find(cat(" special_", function, "(")) ==
         std::string_view::npos;
}

}  // namespace flambeau
