// The part of flambeau._compiler that flambeau.nn traces with.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "frontend/aten/converter.h"

namespace flambeau {

using HostArray = nanobind::ndarray<nanobind::ro, nanobind::c_contig, nanobind::device::cpu>;

/// Keeps the array alive.
Bytes bytes_of(const HostArray& array);

/// A converter that calls `function(builder, arguments)`, which gives a list of tensors.
Convert python_converter(const nanobind::callable& function);

void bind_tracer(nanobind::module_& module);

}  // namespace flambeau
