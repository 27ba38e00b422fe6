// Runs a model that takes one float32 [n, 4] and gives one, such as ../softmax.ir, into memory of
// the program's own.
#include <array>
#include <cstdio>
#include <flambeau/flambeau.hpp>

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  const flambeau::Model model(argv[1]);
  model.verify();
  flambeau::Session session(model);

  std::array<float, 4> x{1, 2, 3, 4}, y{};
  std::array<int64_t, 2> shape{1, 4};
  const auto tensor = [&](float* data) {
    return DLTensor{data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
  };
  session.run_into({tensor(x.data())}, {tensor(y.data())});
  std::printf("%s: %.4f %.4f %.4f %.4f\n", model.output_names()[0].c_str(), y[0], y[1], y[2], y[3]);
  return 0;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
