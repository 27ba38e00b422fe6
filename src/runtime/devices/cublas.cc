// cuBLASLt is column-major, so we ask it for the transposed product: right^T times left^T.
#include "runtime/devices/cublas.h"

#include <array>
#include <bit>

#include "runtime/devices/cuda_driver.h"
#include "runtime/devices/cuda_toolkit.h"

namespace flambeau {
namespace {

// Constants from cublasLt.h, cublas_api.h and library_types.h.
constexpr int kReal32 = 0, kReal64 = 1, kReal16 = 2, kBrainReal16 = 14;
constexpr int kCompute32 = 68, kCompute64 = 70, kComputeTf32 = 77;
constexpr int kTransposeFirst = 3, kEpilogue = 7, kBias = 8, kEpilogueWithBias = 4;
constexpr int kBatchCount = 5, kBatchStride = 6;
constexpr int kMostWorkspace = 1, kFirstAlignment = 5;
constexpr int kNotSupported = 15;

/// The largest batch that some cuBLASLt releases accept.
constexpr int64_t kMostMatrices = 65'535;

/// What NVIDIA advises for sm_90.
constexpr size_t kWorkspaceBytes = size_t{32} << 20;

struct Heuristic {
  std::array<uint64_t, 8> algorithm;
  std::array<uint64_t, 4> unread;
};

void check(int status) {
  if (status != 0) throw Error(cat("cuBLASLt failed, with status ", status));
}

struct Api {
  using Set = int(void*, int attribute, const void* value, size_t bytes);
  using Destroy = int(void*);

  SharedLibrary library = open_cuda_library("cublasLt");

  int (*create)(void**) = library["cublasLtCreate"];
  int (*create_product)(void**, int compute, int scale) = library["cublasLtMatmulDescCreate"];
  Set* set_product = library["cublasLtMatmulDescSetAttribute"];
  Destroy* destroy_product = library["cublasLtMatmulDescDestroy"];
  int (*create_layout)(void**, int type, uint64_t rows, uint64_t columns,
                       int64_t pitch) = library["cublasLtMatrixLayoutCreate"];
  Set* set_layout = library["cublasLtMatrixLayoutSetAttribute"];
  Destroy* destroy_layout = library["cublasLtMatrixLayoutDestroy"];
  int (*create_preference)(void**) = library["cublasLtMatmulPreferenceCreate"];
  Set* set_preference = library["cublasLtMatmulPreferenceSetAttribute"];
  Destroy* destroy_preference = library["cublasLtMatmulPreferenceDestroy"];
  int (*choose)(void* handle, void* product, void* a, void* b, void* c, void* d, void* preference,
                int wanted, Heuristic*, int* found) = library["cublasLtMatmulAlgoGetHeuristic"];
  int (*multiply)(void* handle, void* product, const void* alpha, const void* a, void*,
                  const void* b, void*, const void* beta, const void* c, void*, void* d, void*,
                  const void* algorithm, void* workspace, size_t,
                  void* stream) = library["cublasLtMatmul"];

  void* handle = nullptr;

  Api() {
    const InCudaContext context;
    check(create(&handle));
  }
};

/// Owns a cuBLASLt descriptor, which is a set of attributes.
class Descriptor {
 public:
  template <class Create, class... Args>
  Descriptor(Create* create, Api::Set* set, Api::Destroy* destroy, Args... args)
      : set_(set), handle_(nullptr, destroy) {
    void* made = nullptr;
    check(create(&made, args...));
    handle_.reset(made);
  }

  void* get() const { return handle_.get(); }
  template <class T>
  void set(int attribute, T value) const {
    check(set_(get(), attribute, static_cast<const void*>(&value), sizeof(T)));
  }

 private:
  Api::Set* set_;
  std::unique_ptr<void, Api::Destroy*> handle_;
};

int type_of(const TensorView& x) {
  if (is_half(x.dtype)) return x.dtype == DType::F16 ? kReal16 : kBrainReal16;
  return x.dtype == DType::F32 ? kReal32 : kReal64;
}

Descriptor layout_of(const Api& api, const TensorView& x) {
  const int64_t rows = x.shape.back(), columns = x.shape.end()[-2];
  Descriptor layout(api.create_layout, api.set_layout, api.destroy_layout, type_of(x), rows,
                    columns, rows);
  layout.set(kBatchCount, static_cast<int32_t>(x.count() / (rows * columns)));
  layout.set(kBatchStride, rows * columns);
  return layout;
}

Descriptor product_of(const Api& api, const builtin::LibraryMatmul<InCall>& call) {
  const TensorView& result = *call.result;
  const int single = call.format == "tf32" ? kComputeTf32 : kCompute32;
  Descriptor product(api.create_product, api.set_product, api.destroy_product,
                     result.dtype == DType::F64 ? kCompute64 : single, type_of(result));
  product.set(kTransposeFirst, static_cast<int32_t>(call.is_transposed));
  if (!call.bias.empty()) {
    product.set(kEpilogue, kEpilogueWithBias);
    product.set(kBias, call.bias[0]->data);
  }
  return product;
}

/// A caller's tensor may be a slice, which is less well aligned than the library assumes.
Descriptor preference_for(const Api& api, const std::array<const TensorView*, 4>& matrices) {
  constexpr uintptr_t kBest = 256;
  Descriptor preference(api.create_preference, api.set_preference, api.destroy_preference);
  preference.set(kMostWorkspace, kWorkspaceBytes);
  int attribute = kFirstAlignment;
  for (const TensorView* x : matrices) {
    const uintptr_t pitch = x->shape.back() * size_of(x->dtype);
    preference.set(attribute++, uint32_t{1} << std::countr_zero(
                                    reinterpret_cast<uintptr_t>(x->data) | pitch | kBest));
  }
  return preference;
}

void multiply(const Api& api, const Descriptor& product, const TensorView& left,
              const TensorView& right, const TensorView& result, CallFrame& frame) {
  const Descriptor a = layout_of(api, right), b = layout_of(api, left), d = layout_of(api, result);
  Heuristic best{};
  int found = 0;
  const int status =
      api.choose(api.handle, product.get(), a.get(), b.get(), d.get(), d.get(),
                 preference_for(api, {&right, &left, &result, &result}).get(), 1, &best, &found);
  if (status != kNotSupported) check(status);
  require(status == 0 && found != 0, "cuBLASLt cannot multiply ", long_name(left.dtype), " [",
          join(left.shape), "] by [", join(right.shape), "]");
  const float single_one = 1;
  const double double_one = 1, zero = 0;
  const void* one =
      result.dtype == DType::F64 ? static_cast<const void*>(&double_one) : &single_one;
  check(api.multiply(api.handle, product.get(), one, right.data, a.get(), left.data, b.get(), &zero,
                     result.data, d.get(), result.data, d.get(), &best.algorithm,
                     frame.scratch.data(), kWorkspaceBytes, frame.device.stream()));
}

const Api& loaded_api() {
  static const Api& api = *new Api;
  return api;
}

}  // namespace

void load_cublas() { loaded_api(); }

void cublas_matmul(const builtin::LibraryMatmul<InCall>& call, CallFrame& frame) {
  const Api& api = loaded_api();
  if (call.result->count() == 0) return;
  frame.scratch.reserve(kWorkspaceBytes, frame.device);
  const InCudaContext context;
  const Descriptor product = product_of(api, call);
  const Ints& shape = call.result->shape;
  const int64_t count = call.result->count() / (shape.end()[-2] * shape.back());
  for (int64_t first = 0; first < count; first += kMostMatrices) {
    const auto some = [&](const TensorView* x) {
      const int64_t rows = x->shape.end()[-2], columns = x->shape.back();
      return TensorView{static_cast<char*>(x->data) + first * rows * columns * size_of(x->dtype),
                        x->dtype,
                        {std::min(count - first, kMostMatrices), rows, columns}};
    };
    multiply(api, product, some(call.left), some(call.right), some(call.result), frame);
  }
}

}  // namespace flambeau
