// Opaque objects, which pass through a model by reference.
#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "flambeau/extension.h"

namespace flambeau {

/// A counted reference, which may be null.
class ObjectRef {
 public:
  ObjectRef() = default;
  explicit ObjectRef(FlambeauObject* object);
  ObjectRef(const ObjectRef& other) : ObjectRef(other.object_) {}
  ObjectRef(ObjectRef&& other) noexcept : object_(other.release()) {}
  ObjectRef& operator=(ObjectRef other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~ObjectRef();

  /// For a type of the runtime's own, which derives from FlambeauObject and has a `kType`.
  template <class T, class... Args>
  static ObjectRef make(Args&&... args) {
    FlambeauObject* object = new T(std::forward<Args>(args)...);
    *object = {T::kType, [](FlambeauObject* self) { delete static_cast<T*>(self); }, 0, nullptr};
    return ObjectRef(object);
  }
  /// Takes over a reference that `release` gave up.
  static ObjectRef adopt(FlambeauObject* object);

  FlambeauObject* get() const { return object_; }
  FlambeauObject* release() { return std::exchange(object_, nullptr); }
  std::string_view type() const;

  template <class T>
  T& as() const {
    if (type() != T::kType) throw InputError(cat("expected a ", T::kType, ", got ", type()));
    return *static_cast<T*>(object_);
  }

  /// Keeps `home`, the code that made the object, loaded until the object is destroyed.
  void set_home(std::shared_ptr<const void> home) const;

 private:
  FlambeauObject* object_ = nullptr;
};

}  // namespace flambeau
