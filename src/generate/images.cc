#include "generate/images.h"

#include "base/error.h"

namespace flambeau {
namespace {

int64_t key_of(const Image& image) {
  const std::vector<float>& features = *image.features;
  const uint64_t hash =
      checksum({reinterpret_cast<const char*>(features.data()), features.size() * sizeof(float)});
  return -1 - static_cast<int64_t>((hash + image.columns) % INT64_MAX);
}

}  // namespace

PromptImages::PromptImages(const stored::ImagesT& model, const Ints& prompt,
                           std::vector<Image> images)
    : images_(std::move(images)), features_(prompt.size()), keys_(prompt) {
  int64_t rows = 0;
  for (const Image& image : images_) {
    const int64_t size = std::ssize(*image.features);
    if (model.width <= 0 || size == 0 || size % model.width != 0 || image.columns < 0) {
      throw InputError(cat("expected an image's features to be rows of ", model.width));
    }
    rows += size / model.width;
  }
  if (const int64_t tokens = std::ranges::count(prompt, model.token); tokens != rows) {
    throw InputError(cat("the images have ", rows, " tokens, but the prompt has ", tokens));
  }
  auto image = images_.begin();
  int64_t row = 0, origin = 0, key = 0;
  for (size_t i = 0; i < prompt.size(); ++i) {
    const int64_t next = next_position_;
    Layout& layout = layouts_.emplace_back(Layout{0, {next, next, next}});
    if (prompt[i] == model.token) {
      if (row == 0) std::tie(origin, key) = std::pair(next, key_of(*image));
      if (image->columns != 0) {
        layout.position = {origin, origin + row / image->columns, origin + row % image->columns};
      }
      features_[i] = std::span(*image->features).subspan(row * model.width, model.width);
      keys_[i] = key;
      row = (row + 1) % (std::ssize(*image->features) / model.width);
      if (row == 0) ++image;
    }
    next_position_ = std::max(next, std::ranges::max(layout.position) + 1);
  }
  for (int64_t i = std::ssize(prompt) - 1, run = 0; i >= 0; --i) {
    layouts_[i].run = run = features_[i].empty() ? 0 : run + 1;
  }
}

PromptImages::Layout PromptImages::layout_at(int64_t position) const {
  if (position < std::ssize(layouts_)) return layouts_[position];
  const int64_t own = next_position_ + position - std::ssize(layouts_);
  return {0, {own, own, own}};
}

std::span<const float> PromptImages::features_at(int64_t position) const {
  return position < std::ssize(features_) ? features_[position] : std::span<const float>();
}

}  // namespace flambeau
