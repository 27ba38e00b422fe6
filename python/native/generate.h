// The engine, in the module flambeau._runtime.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>

namespace flambeau {

void bind_generation(nanobind::module_& module);

/// Lets Ctrl-C stop long work that has released the GIL.
std::function<void()> signal_checker();

}  // namespace flambeau
