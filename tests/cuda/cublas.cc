#include <cublasLt.h>

#include <bit>
#include <cstring>
#include <map>

#include "mock.h"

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
  float read(const void* data, int64_t at) const {
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[at];
    return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[at]} << 16);
  }
};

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
  return scale == CUDA_R_32F ? create(product, Product{compute}) : valid_if(false);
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
  if (type != CUDA_R_32F && type != CUDA_R_16BF) return valid_if(false);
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
  return create(preference, 0);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<int>(preference);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void*, size_t bytes) {
  if (which == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return valid_if(bytes == sizeof(uint64_t));
  return valid_if(which >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES &&
                  which <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES && bytes == sizeof(uint32_t));
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  static_assert(sizeof *results == 96 && offsetof(cublasLtMatmulHeuristicResult_t, algo) == 0);
  *results = {};
  *found = 1;
  return static_cast<cublasStatus_t>(mock_log().status_of_choosing);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t handle, const void* alpha,
                              const void* first, cublasLtMatrixLayout_t first_layout,
                              const void* second, cublasLtMatrixLayout_t second_layout,
                              const void* beta, const void*, cublasLtMatrixLayout_t, void* result,
                              cublasLtMatrixLayout_t result_layout, const cublasLtMatmulAlgo_t*,
                              void*, size_t, cudaStream_t stream) {
  const auto& product = as<Product>(handle);
  const auto &a = as<Layout>(first_layout), &b = as<Layout>(second_layout),
             &d = as<Layout>(result_layout);
  const bool transposed = product.transpose == CUBLAS_OP_T;
  if (std::pair(a.rows, a.columns) !=
          (transposed ? std::pair(b.rows, d.rows) : std::pair(d.rows, b.rows)) ||
      b.columns != d.columns || a.count != d.count || d.count > 65535 || b.count != d.count ||
      a.type != b.type || *static_cast<const float*>(alpha) != 1 ||
      *static_cast<const float*>(beta) != 0) {
    return valid_if(false);
  }
  const std::map<cublasComputeType_t, std::string> names{{CUBLAS_COMPUTE_32F, "32F"},
                                                         {CUBLAS_COMPUTE_32F_FAST_TF32, "TF32"}};
  mock_log().compute_types.push_back(names.at(product.compute) +
                                     (a.type == CUDA_R_16BF ? " of 16BF" : ""));
  mock_log().streams.insert(stream);
  for (int64_t batch = 0; batch < d.count; ++batch) {
    for (uint64_t i = 0; i < d.rows * d.columns; ++i) {
      const uint64_t row = i % d.rows, column = i / d.rows;
      float sum = product.epilogue == CUBLASLT_EPILOGUE_BIAS ? product.bias[row] : 0;
      for (uint64_t k = 0; k < b.rows; ++k) {
        sum += a.read(first, transposed ? a.offset(batch, k, row) : a.offset(batch, row, k)) *
               b.read(second, b.offset(batch, k, column));
      }
      static_cast<float*>(result)[d.offset(batch, row, column)] = sum;
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
