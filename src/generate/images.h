// The images of a prompt: which token stands for which features, and where RoPE places it.
#pragma once

#include <array>
#include <span>

#include "abi/container.h"
#include "base/containers.h"

namespace flambeau {

/// What the model's method `image` has made of one image.
struct Image {
  std::shared_ptr<const std::vector<float>> features;  ///< A row for each of its tokens.
  /// If not zero, its tokens are a grid of this width, and RoPE gives each its row and its column.
  int64_t columns = 0;
};

class PromptImages {
 public:
  /// A token's row of the model's input `layout`.
  struct Layout {
    /// For an image's token, how many such tokens run on from it, itself included. Otherwise zero.
    int64_t run;
    std::array<int64_t, 3> position;  ///< Along time, height and width.
  };

  /// Throws an InputError unless the prompt has one of the model's image tokens for each row.
  PromptImages(const stored::ImagesT& model, const Ints& prompt, std::vector<Image> images);

  /// These take any position in the sequence, within the prompt or after it.
  Layout layout_at(int64_t position) const;
  std::span<const float> features_at(int64_t position) const;
  /// The prompt for the prefix cache. Each image token is a negative hash of its image.
  const Ints& keys() const { return keys_; }
  int64_t longest_run() const { return std::ranges::max(layouts_, {}, &Layout::run).run; }

 private:
  std::vector<Image> images_;
  std::vector<Layout> layouts_;
  std::vector<std::span<const float>> features_;
  Ints keys_;
  int64_t next_position_ = 0;
};

}  // namespace flambeau
