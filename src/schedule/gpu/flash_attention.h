// Flash attention: an online softmax that keeps each query's highest score so far, and scales its
// sums down whenever that rises.
//   a block for each head, query tile, tile of the values' columns, and split-KV part
//     for each tile of keys
//       scores = queries x keys
//       weights = exp(score - max)     rounded to the values' type, on tensor cores
//       sums += weights x values
//     epilogue of sums / total, or with split-KV, of the sums, the max and the total
#pragma once

#include "schedule/gpu/generators.h"
#include "schedule/gpu/tile.h"

namespace flambeau::gpu {

class FlashAttention {
 public:
  /// The work of one thread block. A query is identified by its row in the tile.
  struct Problem {
    Expr queries;                   ///< How many of the tile's rows hold a query.
    Expr first_key, end_key;        ///< The visible keys. With split-KV, the first is 0.
    ReadElement query, key, value;  ///< (query, d), (key, d) and (column, key).
    std::function<Expr(const Expr& query, const Expr& key, const Expr& product)> score;
    std::function<Expr(const Expr& query, const Expr& maximum, const Expr& total)> divisor;
    /// The index of the query's results, without the last axis or the split-KV axis.
    std::function<Index(const Expr& query)> place;
  };

  struct Sizes {
    DType factors;
    Expr width, columns;    ///< The head_dim of the keys, and of the values.
    int64_t usual_queries;  ///< How many queries usually share their keys.
    std::optional<Expr> parts;
  };

  FlashAttention(const Tiling& tiling, Sizes sizes);

  int64_t tile_queries() const { return shape_.rows; }
  /// Writes a kernel with thread blocks for each index in the shape `tiles`.
  void write(const Shape& tiles, const std::function<Problem(const Index&)>& problem_at);

 private:
  Expr number(double value) const { return cast(shape_.sums(), value); }
  void for_each_query(const Writer::LoopBody& body) const { w_.loop("r", sums_.rows, body); }
  Array for_each_query_with(const std::string& name, double initial) const;
  Fragment score(const LeftOperand& queries, const Expr& first);
  void turn_into_weights(const Fragment& scores);
  void store(const Expr& first_column, const Expr& part);

  const Tiling& tiling_;
  Writer& w_;
  Sizes sizes_;
  TileShape shape_;
  int64_t tile_keys_, tile_columns_;

  Problem problem_;
  std::unique_ptr<Tile> tile_;
  Fragment sums_;
  Array totals_, maxima_;
};

}  // namespace flambeau::gpu
