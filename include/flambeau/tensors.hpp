// The tensors of the C++ API: views of your own memory, and the results of a call.
#ifndef FLAMBEAU_TENSORS_HPP_
#define FLAMBEAU_TENSORS_HPP_

#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "flambeau/flambeau.h"

namespace flambeau {    // NOLINT(modernize-concat-nested-namespaces): that needs C++20.
inline namespace api {  // Keeps these symbols apart from those of the library's own classes.

class Error : public std::runtime_error {
 public:
  /// For the last failure of the C API.
  explicit Error(FlambeauStatus status) : Error(status, flambeau_last_error()) {}
  Error(FlambeauStatus status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  FlambeauStatus status() const { return status_; }

 private:
  FlambeauStatus status_;
};

/// Throws unless a function of the C API succeeded.
inline void check(FlambeauStatus status) {
  if (status != FLAMBEAU_OK) throw Error(status);
}

struct Release {
  void operator()(FlambeauModel* model) const { flambeau_model_free(model); }
  void operator()(FlambeauSession* session) const { flambeau_session_free(session); }
  void operator()(FlambeauObject* object) const { flambeau_object_release(object); }
  void operator()(FlambeauCancellation* cancellation) const {
    flambeau_cancellation_free(cancellation);
  }
  void operator()(DLManagedTensor* tensor) const { tensor->deleter(tensor); }
};

using Tensor = std::unique_ptr<DLManagedTensor, Release>;
/// Owns one reference.
using Object = std::unique_ptr<FlambeauObject, Release>;

/// The bits of the two half types, which C++17 lacks.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
constexpr DLDataType dtype_of() {
  constexpr bool kIsHalf = std::is_same_v<T, Float16>, kIsBrain = std::is_same_v<T, BFloat16>;
  static_assert(std::is_arithmetic_v<T> || kIsHalf || kIsBrain, "a tensor holds numbers");
  constexpr uint8_t kBool = 6;  // Older DLPack headers lack it.
  const int code = std::is_same_v<T, bool>                  ? kBool
                   : kIsBrain                               ? int{kDLBfloat}
                   : kIsHalf || std::is_floating_point_v<T> ? int{kDLFloat}
                   : std::is_signed_v<T>                    ? int{kDLInt}
                                                            : int{kDLUInt};
  return {static_cast<uint8_t>(code), 8 * sizeof(T), 1};
}

/// A row-major tensor in memory that you own, or an opaque object. It copies no data.
class View {
 public:
  /// Of a vector, an array or a span, which must have exactly that many elements. A temporary one
  /// is moved into the view.
  template <class Span, class T = std::remove_pointer_t<decltype(std::data(std::declval<Span&>()))>>
  View(Span&& span, std::vector<int64_t> shape)
      : dtype_(dtype_of<std::remove_cv_t<T>>()),
        shape_(std::move(shape)),
        is_const_(std::is_const_v<T>) {
    double count = 1;  // It cannot overflow.
    for (const int64_t size : shape_) count *= static_cast<double>(size);
    if (count != static_cast<double>(std::size(span))) {
      throw Error(FLAMBEAU_INPUT_ERROR,
                  "the shape does not fit the " + std::to_string(std::size(span)) + " elements");
    }
    if constexpr (std::is_lvalue_reference_v<Span>) {
      data_ = std::data(span);
    } else {
      const auto own = std::make_shared<Span>(std::forward<Span>(span));
      data_ = std::data(*own);
      temporary_ = own;
    }
  }
  View(const Object& object) : object_(object.get()) {}  // NOLINT(google-explicit-constructor)

  /// Valid while this view lives.
  DLTensor tensor() const {
    return {const_cast<void*>(data_),
            {kDLCPU, 0},
            static_cast<int>(shape_.size()),
            dtype_,
            const_cast<int64_t*>(shape_.data()),
            nullptr,
            0};
  }
  FlambeauObject* object() const { return object_; }
  bool is_const() const { return is_const_; }

 private:
  const void* data_ = nullptr;
  std::shared_ptr<const void> temporary_;
  DLDataType dtype_ = dtype_of<int64_t>();
  std::vector<int64_t> shape_;
  FlambeauObject* object_ = nullptr;
  bool is_const_ = false;
};

/// The elements of a result, in row-major order. Copies share them, and keep them alive.
template <class T>
class Values {
 public:
  explicit Values(std::shared_ptr<DLManagedTensor> tensor) : tensor_(std::move(tensor)) {}

  std::vector<int64_t> shape() const { return {plain().shape, plain().shape + plain().ndim}; }
  size_t size() const {
    size_t count = 1;
    for (int axis = 0; axis < plain().ndim; ++axis) {
      count *= static_cast<size_t>(plain().shape[axis]);
    }
    return count;
  }
  T* data() const { return static_cast<T*>(plain().data); }
  T* begin() const { return data(); }
  T* end() const { return data() + size(); }
  T& operator[](size_t position) const { return data()[position]; }

 private:
  const DLTensor& plain() const { return tensor_->dl_tensor; }

  std::shared_ptr<DLManagedTensor> tensor_;
};

/// What a call gives. Each output is found by its name or by its position.
class Outputs {
 public:
  /// Takes ownership of the results.
  Outputs(const FlambeauMethod& method, const std::vector<FlambeauResult>& results) {
    for (size_t i = 0; i < results.size(); ++i) {
      Output& output =
          outputs_.emplace_back(Output{method.outputs[i].name, nullptr, Object(results[i].object)});
      if (results[i].tensor != nullptr) output.tensor.reset(results[i].tensor, Release());
    }
  }

  size_t size() const { return outputs_.size(); }

  /// Throws unless the output is a tensor of that type.
  template <class T>
  Values<T> get(size_t position = 0) const {
    const Output& output = at(position);
    const DLDataType wanted = dtype_of<T>(),
                     actual = output.tensor ? output.tensor->dl_tensor.dtype : DLDataType();
    if (actual.code != wanted.code || actual.bits != wanted.bits) {
      throw Error(FLAMBEAU_INPUT_ERROR, "output '" + output.name + "' has another type");
    }
    return Values<T>(output.tensor);
  }
  template <class T>
  Values<T> get(const std::string& name) const {
    return get<T>(position_of(name));
  }

  /// Null if the output is a tensor.
  const Object& object(size_t position = 0) const { return at(position).object; }
  const Object& object(const std::string& name) const { return object(position_of(name)); }

 private:
  struct Output {
    std::string name;
    std::shared_ptr<DLManagedTensor> tensor;
    Object object;
  };

  const Output& at(size_t position) const {
    if (position >= size()) {
      throw Error(FLAMBEAU_INPUT_ERROR, "there is no output " + std::to_string(position));
    }
    return outputs_[position];
  }

  size_t position_of(const std::string& name) const {
    for (size_t i = 0; i < size(); ++i) {
      if (outputs_[i].name == name) return i;
    }
    throw Error(FLAMBEAU_INPUT_ERROR, "there is no output '" + name + "'");
  }

  std::vector<Output> outputs_;
};

}  // namespace api
}  // namespace flambeau

#endif  // FLAMBEAU_TENSORS_HPP_
