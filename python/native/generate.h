// The engine, in the module flambeau._runtime.
#pragma once

#include <nanobind/nanobind.h>

namespace flambeau {

void bind_generation(nanobind::module_& module);

}  // namespace flambeau
