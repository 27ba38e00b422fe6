// The part of flambeau._compiler that reads ONNX models for flambeau.onnx.
#pragma once

#include <nanobind/nanobind.h>

namespace flambeau {

void bind_onnx(nanobind::module_& module);

}  // namespace flambeau
