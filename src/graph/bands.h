// Bands of rows: what kernels pass to each other through the cache when they are chained.
#pragma once

#include "graph/ir.h"

namespace flambeau {

/// Whether the kernel's body is a chain: a list of kernels, each of which feeds the next.
bool is_chain(const Function& body);

/// A kernel that can compute any band of its rows.
struct Link {
  Value result;
  /// Nothing for a formula, whose result may be cut anywhere between its last axes.
  std::optional<Banding> banding = std::nullopt;
  /// The operand of which a band needs only a band, if there is one.
  std::optional<Value> source = std::nullopt;
  /// Whether its rows follow each other in its result's memory.
  bool stores_in_order = true;
};

std::optional<Link> as_link(const Node& kernel);

/// Whether a band of the first is all that one of the second needs, and nothing else needs it.
bool feeds(const Link& first, const Link& second, const ByValue<int>& uses);

/// The lines that a chain is cut along: those of its one link with a window, or else its rows.
/// Nothing if some link has rows that do not divide evenly among them.
std::optional<Banding> lines_of_chain(const std::vector<Link>& links);

}  // namespace flambeau
