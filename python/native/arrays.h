// Python's arrays and objects, as the runtime takes them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "runtime/inputs.h"

namespace flambeau {

namespace nb = nanobind;

using Borrowed = nb::ndarray<nb::ro>;

/// The view is valid while `held` is.
inline TensorView view_of(nb::handle object, const stored::Port& port, Borrowed& held) {
  if (nb::isinstance<ObjectRef>(object)) {
    return {.shape = {}, .object = nb::cast<ObjectRef>(object)};
  }
  if (!nb::try_cast(object, held, false)) {
    reject({port}, cat("expected ", describe(port), ", got another kind of array"));
  }
  TensorView view{const_cast<void*>(held.data()),
                  from_dlpack(held.dtype().code, held.dtype().bits, {port}),
                  {held.shape_ptr(), held.shape_ptr() + held.ndim()},
                  {held.stride_ptr(), held.stride_ptr() + held.ndim()}};
  view.on_device = is_on_device(held.device_type(), held.device_id(), {port});
  view.read_only = port.written() && nb::hasattr(object, "flags") &&
                   !nb::cast<bool>(object.attr("flags").attr("writeable"));
  return view;
}

/// The arguments of one call. It keeps their arrays alive.
struct Arguments {
  Arguments(const stored::Function& function, const nb::list& arrays) : held(arrays.size()) {
    const Ports& ports = *function.inputs();
    invariant(arrays.size() == ports.size());
    views.reserve(ports.size());
    for (size_t i = 0; i < ports.size(); ++i) {
      views.push_back(view_of(arrays[i], *ports[i], held[i]));
    }
  }

  std::vector<Borrowed> held;
  std::vector<TensorView> views;
};

}  // namespace flambeau
