#include "runtime/object.h"

#include <atomic>

namespace flambeau {

using Home = std::shared_ptr<const void>;

ObjectRef::ObjectRef(FlambeauObject* object) : object_(object) {
  if (object_ != nullptr) ++std::atomic_ref(object_->references);
}

ObjectRef::~ObjectRef() {
  if (object_ == nullptr || --std::atomic_ref(object_->references) != 0) return;
  const std::unique_ptr<Home> home(static_cast<Home*>(object_->home));
  if (object_->destroy != nullptr) object_->destroy(object_);
}

ObjectRef ObjectRef::adopt(FlambeauObject* object) {
  ObjectRef reference;
  reference.object_ = object;
  return reference;
}

std::string_view ObjectRef::type() const {
  return object_ == nullptr || object_->type == nullptr ? "no object" : object_->type;
}

void ObjectRef::set_home(Home home) const {
  if (object_->home == nullptr) object_->home = new Home(std::move(home));
}

}  // namespace flambeau
