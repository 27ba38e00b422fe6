// Compiling text IR and running it, for tests.
#pragma once

#include <gmock/gmock.h>

#include "driver/pipeline.h"
#include "runtime/vm/session.h"

namespace flambeau {

std::shared_ptr<const Model> compile_text(std::string_view text, const CompileOptions& options = {},
                                          int threads = 2);

/// Both modules are text IR. Names and spacing do not count.
inline void expect_pass(const std::function<Module(Module)>& pass, std::string_view before,
                        std::string_view after) {
  EXPECT_EQ(print(pass(parse_module(before))), print(parse_module(after)));
}

/// The tiles of AVX-512 are also built from AVX2 instructions, so that every machine runs both
/// kinds.
std::vector<Target> tile_targets();

/// Row-major float32 or int64 data.
template <class T>
TensorView view_of(std::vector<T>& data, Ints shape) {
  return {data.data(), std::is_floating_point_v<T> ? DType::F32 : DType::I64, std::move(shape)};
}

std::vector<float> floats_of(const OutputTensor& tensor);

/// The message of the error that `action` throws, which must be of that class.
template <class Thrown = Error>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Thrown& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace flambeau
