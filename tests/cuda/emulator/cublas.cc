// Products, from their descriptors. Sums are made in the compute type, one term after another.
#include <cublasLt.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "emulator.h"
#include "memory.h"
#include "streams.h"

namespace {

struct Product {
  cublasComputeType_t compute;
  int32_t transpose = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const float* bias = nullptr;
};

struct Layout {
  cudaDataType type;
  uint64_t rows, columns;
  int64_t pitch;
  int32_t count = 1;
  int64_t stride = 0;

  int64_t offset(int64_t batch, uint64_t row, uint64_t column) const {
    return batch * stride + column * pitch + row;
  }
};

/// In bytes, of A, B, C and D. An algorithm relies on those that it was chosen for.
using Alignments = std::array<uint32_t, 4>;

struct Operand {
  const void* data;
  Layout layout;

  double read(int64_t batch, uint64_t row, uint64_t column, cublasComputeType_t compute) const {
    const int64_t at = layout.offset(batch, row, column);
    if (layout.type == CUDA_R_64F) return static_cast<const double*>(data)[at];
    if (layout.type == CUDA_R_16F) return static_cast<const _Float16*>(data)[at];
    if (layout.type == CUDA_R_16BF) {
      return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[at]} << 16);
    }
    const float x = static_cast<const float*>(data)[at];
    if (compute != CUBLAS_COMPUTE_32F_FAST_TF32 || std::isnan(x)) return x;
    return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x1000) & ~0x1FFFU);
  }
};

template <class T>
void multiply(const Product& product, const Operand& a, const Operand& b, T* result,
              const Layout& d) {
  for (const void* memory : {a.data, b.data, static_cast<const void*>(product.bias)}) {
    emulator::touch(memory);
  }
  const bool transposed = product.transpose == CUBLAS_OP_T;
  const uint64_t depth = b.layout.rows;
  std::vector<T> left(depth * d.rows);
  for (int64_t batch = 0; batch < d.count; ++batch) {
    for (uint64_t i = 0; i < left.size(); ++i) {
      const uint64_t row = i % d.rows, k = i / d.rows;
      left[i] = static_cast<T>(
          a.read(batch, transposed ? k : row, transposed ? row : k, product.compute));
    }
    for (uint64_t column = 0; column < d.columns; ++column) {
      T* sums = result + d.offset(batch, 0, column);
      std::fill_n(sums, d.rows, 0);
      for (uint64_t k = 0; k < depth; ++k) {
        const auto factor = static_cast<T>(b.read(batch, k, column, product.compute));
        for (uint64_t row = 0; row < d.rows; ++row) sums[row] += left[k * d.rows + row] * factor;
      }
      if (product.epilogue != CUBLASLT_EPILOGUE_BIAS) continue;
      for (uint64_t row = 0; row < d.rows; ++row) sums[row] += product.bias[row];
    }
  }
}

/// Of the library's table, the rows whose result is as wide as their sums.
bool is_supported(const Product& product, cudaDataType operands, cudaDataType result) {
  if (product.compute == CUBLAS_COMPUTE_64F) return operands == CUDA_R_64F && result == CUDA_R_64F;
  const bool takes_halves = product.compute == CUBLAS_COMPUTE_32F;
  return result == CUDA_R_32F &&
         (operands == CUDA_R_32F ||
          (takes_halves && (operands == CUDA_R_16F || operands == CUDA_R_16BF)));
}

template <class T>
bool is_plain_product(const void* alpha, const void* beta) {
  return *static_cast<const T*>(alpha) == 1 && *static_cast<const T*>(beta) == 0;
}

template <class T, class Handle>
T& as(Handle handle) {
  return *reinterpret_cast<T*>(handle);
}

template <class T, class Handle>
cublasStatus_t create(Handle* handle, const T& contents) {
  *handle = reinterpret_cast<Handle>(new T(contents));
  return CUBLAS_STATUS_SUCCESS;
}

template <class T, class Handle>
cublasStatus_t destroy(Handle handle) {
  delete &as<T>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t valid_if(bool condition) {
  return condition ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

template <class T>
cublasStatus_t set(T& field, const void* value, size_t bytes) {
  if (bytes == sizeof field) std::memcpy(static_cast<void*>(&field), value, bytes);
  return valid_if(bytes == sizeof field);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return scale == (compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F)
             ? create(product, Product{compute})
             : valid_if(false);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) {
  return destroy<Product>(product);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void* value, size_t bytes) {
  auto& product = as<Product>(handle);
  if (which == CUBLASLT_MATMUL_DESC_TRANSA) return set(product.transpose, value, bytes);
  if (which == CUBLASLT_MATMUL_DESC_EPILOGUE) return set(product.epilogue, value, bytes);
  return which == CUBLASLT_MATMUL_DESC_BIAS_POINTER ? set(product.bias, value, bytes)
                                                    : valid_if(false);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t pitch) {
  if (std::cmp_less(pitch, rows)) return valid_if(false);
  return create(layout, Layout{type, rows, columns, pitch});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, size_t bytes) {
  auto& layout = as<Layout>(handle);
  if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return set(layout.count, value, bytes);
  return which == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET ? set(layout.stride, value, bytes)
                                                              : valid_if(false);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, Alignments{256, 256, 256, 256});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Alignments>(preference);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void* value, size_t bytes) {
  if (which == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return valid_if(bytes == sizeof(uint64_t));
  return set(as<Alignments>(preference).at(which - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
             value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  static_assert(sizeof *results == 96 && offsetof(cublasLtMatmulHeuristicResult_t, algo) == 0);
  *results = {};
  std::memcpy(&results->algo, &as<Alignments>(preference), sizeof(Alignments));
  *found = 1;
  return static_cast<cublasStatus_t>(emulator::log().status_of_choosing);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t handle, const void* alpha,
                              const void* first, cublasLtMatrixLayout_t first_layout,
                              const void* second, cublasLtMatrixLayout_t second_layout,
                              const void* beta, const void*, cublasLtMatrixLayout_t, void* result,
                              cublasLtMatrixLayout_t result_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void*, size_t,
                              cudaStream_t stream) {
  const auto held = emulator::lock();
  Product product = as<Product>(handle);
  const auto &a = as<Layout>(first_layout), &b = as<Layout>(second_layout),
             &d = as<Layout>(result_layout);
  const bool transposed = product.transpose == CUBLAS_OP_T, is_double = d.type == CUDA_R_64F;
  const auto is_aligned = [&](const void* memory, size_t which) {
    return reinterpret_cast<uintptr_t>(memory) % as<const Alignments>(algorithm).at(which) == 0;
  };
  if (std::pair(a.rows, a.columns) !=
          (transposed ? std::pair(b.rows, d.rows) : std::pair(d.rows, b.rows)) ||
      b.columns != d.columns || a.count != d.count || d.count > 65535 || b.count != d.count ||
      a.type != b.type || !is_supported(product, a.type, d.type) ||
      !(is_double ? is_plain_product<double> : is_plain_product<float>)(alpha, beta) ||
      !is_aligned(first, 0) || !is_aligned(second, 1) || !is_aligned(result, 3)) {
    return valid_if(false);
  }
  emulator::log().compute_types.emplace_back(product.compute == CUBLAS_COMPUTE_32F_FAST_TF32
                                                 ? "TF32"
                                             : a.type == CUDA_R_16BF ? "16BF"
                                                                     : "full");
  if (emulator::log().transposes_operand) {
    product.transpose = transposed ? CUBLAS_OP_N : CUBLAS_OP_T;
  }
  return valid_if(emulator::enqueue(stream, [=] {
                    if (is_double) {
                      return multiply(product, {first, a}, {second, b},
                                      static_cast<double*>(result), d);
                    }
                    multiply(product, {first, a}, {second, b}, static_cast<float*>(result), d);
                  }) == CUDA_SUCCESS);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
