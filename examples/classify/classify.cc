// Names what a photograph shows. It reads a binary PPM from its input: `djpeg cat.jpg | classify`.
#include <algorithm>
#include <cstdio>
#include <flambeau/flambeau.hpp>
#include <string>

#include "resnet.h"

int main() try {
  int width = 0, height = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): five digits cannot overflow.
  if (std::scanf("P6 %5d %5d 255%*c", &width, &height) != 2 || width < 1 || height < 1) {
    throw std::runtime_error("the input is not a binary PPM");
  }
  std::vector<uint8_t> pixels(size_t{3} * width * height);
  pixels.resize(std::fread(pixels.data(), 1, pixels.size(), stdin));

  const flambeau::Model model(resnet_flam);
  flambeau::Session session(model);
  const auto chances = session.call({{"pixels", {pixels, {height, width, 3}}}}).get<float>();

  const float* best = std::max_element(chances.begin(), chances.end());
  std::string_view labels = model.asset("labels.txt");
  for (const float* x = chances.begin(); x != best; ++x) {
    labels.remove_prefix(labels.find('\n') + 1);
  }
  const std::string label(labels.substr(0, labels.find('\n')));
  std::printf("%.0f%% %s\n", 100 * *best, label.c_str());
  return 0;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
