// Runs a model that takes one float32 [n, 4] and gives one, such as ../softmax.ir.
#include <array>
#include <cstdio>
#include <flambeau/flambeau.hpp>

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  const flambeau::Model model(argv[1]);
  flambeau::Session session(model);

  const std::array<float, 4> x{1, 2, 3, 4};
  const flambeau::Values<float> y = session.call({{"x", {x, {1, 4}}}}).get<float>();
  std::printf("%s: %.4f %.4f %.4f %.4f\n", model.output_names()[0].c_str(), y[0], y[1], y[2], y[3]);
  return 0;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
