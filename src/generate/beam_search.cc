#include "generate/beam_search.h"

#include <cmath>

namespace flambeau {
namespace {

void normalise(std::span<float> logits) {
  const auto total = static_cast<float>(log_sum_exp(logits));
  for (float& logit : logits) logit -= total;
}

}  // namespace

std::vector<float> BeamSearch::scores_after(const Beam& beam, std::span<const float> logits,
                                            const Rules& rules) const {
  if (!std::isfinite(highest_of(logits))) throw NotFiniteError();
  std::vector<float> scores(logits.begin(), logits.end());
  normalise(scores);
  beam.sampler.adjust(scores, rules.after(beam.tokens));
  if (options_.decoding.renormalize_logits && std::isfinite(highest_of(scores))) normalise(scores);
  for (float& score : scores) score += beam.score;
  return scores;
}

float BeamSearch::penalised(float score, int64_t length) const {
  return score / static_cast<float>(std::pow(length, options_.decoding.length_penalty));
}

void BeamSearch::advance(std::span<const float> logits, const Rules& rules) {
  const size_t beams = options_.decoding.num_beams, vocabulary = logits.size() / running_.size();
  // So many that there are enough beams left even if each may take any stop token.
  const size_t wanted =
      beams * std::max<size_t>(options_.stop_tokens.value_or(Ints()).size() + 1, 2);
  const auto own = [&](size_t beam) { return logits.subspan(beam * vocabulary, vocabulary); };
  std::vector<float> scores;
  for (size_t i = 0; i < running_.size(); ++i) {
    scores = joined(std::move(scores), scores_after(running_[i], own(i), rules));
  }
  std::vector<Beam> next;
  size_t rank = 0;
  for (const auto& [score, place] : highest_few(scores, wanted)) {
    if (!std::isfinite(score) || next.size() == beams) break;
    const size_t parent = place / vocabulary;
    const auto token = static_cast<int64_t>(place % vocabulary);
    Beam beam = running_[parent];
    beam.tokens.push_back(token);
    beam.sampler.note(token);
    beam.reply.push_back(token_with(token, own(parent), options_.logprobs));
    beam.parent = static_cast<int64_t>(parent);
    beam.finish = rules.finish_of(beam.tokens);
    const bool goes_on = beam.finish == Finish::NotYet;
    beam.score = goes_on ? score : penalised(score, std::ssize(beam.reply));
    if (goes_on) {
      next.push_back(std::move(beam));
    } else if (rank < beams) {
      const auto worse =
          std::ranges::upper_bound(finished_, beam.score, std::greater(), &Beam::score);
      finished_.insert(worse, std::move(beam));
    }
    ++rank;
  }
  while (finished_.size() > beams) finished_.pop_back();
  running_ = std::move(next);
  if (has_ended()) running_.clear();
}

bool BeamSearch::has_ended() const {
  const stored::DecodingT& rules = options_.decoding;
  if (running_.empty()) return true;
  if (std::ssize(finished_) < rules.num_beams) return false;
  const bool may_grow =
      rules.early_stopping == stored::EarlyStopping::Never && rules.length_penalty > 0;
  const int64_t length = may_grow ? options_.max_new_tokens : std::ssize(running_[0].reply);
  return rules.early_stopping == stored::EarlyStopping::AtOnce ||
         penalised(running_[0].score, length) <= finished_.back().score;
}

}  // namespace flambeau
