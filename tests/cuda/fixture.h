// Models for CUDA, on the emulator.
#pragma once

#include <cuda.h>

#include "emulator/emulator.h"
#include "support.h"

namespace flambeau {

inline std::shared_ptr<const Model> for_cuda(std::string_view text,
                                             const std::string& precision = "highest") {
  return compile_text(text,
                      {.targets = parse_targets("cuda"), .precision = parse_precision(precision)});
}

/// The emulator's memory is the host's.
template <class T>
TensorView on_device(std::vector<T>& data, Ints shape, Ints strides = {}) {
  TensorView view = view_of(data, std::move(shape));
  view.strides = std::move(strides);
  view.on_device = true;
  return view;
}

/// Any address serves as a stream.
inline void finish(void* stream = nullptr) { cuda_device().on_stream(stream).synchronise(); }

class Cuda : public testing::Test {
 protected:
  void SetUp() override { log = {}; }
  void TearDown() override { EXPECT_THAT(log.live, testing::IsEmpty()); }

  emulator::Log& log = emulator::log();
};

}  // namespace flambeau
