// Flash attention: an online softmax that keeps each query's highest score so far, and scales its
// sums down whenever that rises.
//   a block for each head, tile of queries, tile of the values' columns, and part of the keys
//     for each tile of keys
//       scores = queries x keys
//       weights = exp(score - max)     rounded to the values' type, on tensor cores
//       sums += weights x values
//     epilogue of sums / total, or for a part, of the sums and both statistics
#pragma once

#include "schedule/gpu/generators.h"
#include "schedule/gpu/tile.h"

namespace flambeau::gpu {

class FlashAttention {
 public:
  /// What one block does. A query is known by its row in the tile.
  struct Problem {
    Expr queries;                   ///< How many of the tile's rows have one.
    Expr first_key, end_key;        ///< All that the queries may see. A part starts at zero.
    ReadElement query, key, value;  ///< (query, d), (key, d) and (column, key).
    std::function<Expr(const Expr& query, const Expr& key, const Expr& product)> score;
    std::function<Expr(const Expr& query, const Expr& maximum, const Expr& total)> divisor;
    /// The index of the query's results, without the last axis or that of the parts.
    std::function<Index(const Expr& query)> place;
  };

  struct Sizes {
    DType factors;
    Expr width, columns;    ///< Of the keys, and of the values.
    int64_t usual_queries;  ///< That share their keys.
    std::optional<Expr> parts;
  };

  FlashAttention(const Tiling& tiling, Sizes sizes);

  int64_t tile_queries() const { return shape_.rows; }
  /// Has blocks for each index below `tiles`.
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
