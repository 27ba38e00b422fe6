#include "generate/rules.h"

#include <cmath>

namespace flambeau {
namespace {

constexpr int kEndOfWord = -1;

/// The tokens that would make the last `size` tokens repeat an n-gram of `text`.
Ints repeating(const Ints& tokens, const Ints& text, int64_t size) {
  Ints found;
  if (size == 0 || size - 1 > std::ssize(tokens)) return found;
  for (int64_t first = 0; first + size <= std::ssize(text); ++first) {
    if (std::equal(tokens.end() - (size - 1), tokens.end(), text.begin() + first)) {
      found.push_back(text[first + size - 1]);
    }
  }
  return found;
}

/// The tokens that would complete one of the words.
Ints completing(const Ints& tokens, const std::vector<int>& words) {
  Ints found;
  for (auto first = words.begin(); first != words.end();) {
    const auto end = std::find(first, words.end(), kEndOfWord);
    if (end != first && end - first <= std::ssize(tokens) &&
        std::equal(first, end - 1, tokens.end() - (end - first - 1))) {
      found.push_back(end[-1]);
    }
    first = end == words.end() ? end : end + 1;
  }
  return found;
}

}  // namespace

void check_rules(const stored::DecodingT& rules, int64_t vocabulary) {
  constexpr int kMostBeams = 256;
  if (std::min({rules.no_repeat_ngram_size, rules.encoder_no_repeat_ngram_size, rules.min_length,
                rules.min_new_tokens}) < 0) {
    throw InputError("a least length, or the size of an n-gram, cannot be negative");
  }
  if (rules.num_beams < 1 || rules.num_beams > kMostBeams) {
    throw InputError(cat("expected num_beams from 1 to ", kMostBeams, ", got ", rules.num_beams));
  }
  if (!std::isfinite(rules.length_penalty)) throw InputError("expected a finite length_penalty");
  for (const std::vector<int>* list :
       {&rules.suppress_tokens, &rules.begin_suppress_tokens, &rules.bad_words_ids,
        &rules.forced_bos_token_id, &rules.forced_eos_token_id}) {
    for (const int token : *list) {
      if (token >= (list == &rules.bad_words_ids ? kEndOfWord : 0) && token < vocabulary) continue;
      throw InputError(cat("expected the tokens to forbid or force to be from 0 to ",
                           vocabulary - 1, ", got ", token));
    }
  }
}

std::span<const int> Rules::forced_after(int64_t length) const {
  const stored::DecodingT& rules = options_.decoding;
  const bool is_last = length + 1 - prompt_tokens_ == options_.max_new_tokens;
  if (is_last && !rules.forced_eos_token_id.empty()) return rules.forced_eos_token_id;
  return length == 1 ? std::span<const int>(rules.forced_bos_token_id) : std::span<const int>();
}

Ints Rules::forbidden_after(const Ints& tokens) const {
  const stored::DecodingT& rules = options_.decoding;
  const int64_t length = std::ssize(tokens), made = length - prompt_tokens_;
  Ints found = joined(joined(repeating(tokens, tokens, rules.no_repeat_ngram_size),
                             repeating(tokens, source_, rules.encoder_no_repeat_ngram_size)),
                      completing(tokens, rules.bad_words_ids));
  const auto add = [&](const auto& more) { found.insert(found.end(), more.begin(), more.end()); };
  add(rules.suppress_tokens);
  const bool starts_forced = prompt_tokens_ == 1 && !rules.forced_bos_token_id.empty();
  if (made == (starts_forced ? 1 : 0)) add(rules.begin_suppress_tokens);
  if (rules.min_new_tokens > 0 ? made < rules.min_new_tokens : length < rules.min_length) {
    add(options_.stop_tokens.value_or(Ints()));
  }
  return found;
}

bool Rules::apply(const Ints& tokens, std::span<float> logits) const {
  if (const std::span<const int> forced = forced_after(std::ssize(tokens)); !forced.empty()) {
    forbid(logits);
    for (const int token : forced) logits[token] = 0;
    return true;
  }
  const Ints forbidden = forbidden_after(tokens);
  for (const int64_t token : forbidden) {
    if (token >= 0 && token < std::ssize(logits)) logits[token] = -INFINITY;
  }
  return !forbidden.empty();
}

// A forced token never stops a reply: the first is part of its frame, and the last cuts it short.
Finish Rules::finish_of(const Ints& tokens) const {
  if (options_.stop_tokens && contains(*options_.stop_tokens, tokens.back()) &&
      forced_after(std::ssize(tokens) - 1).empty()) {
    return Finish::Stop;
  }
  const bool is_full = std::ssize(tokens) - prompt_tokens_ == options_.max_new_tokens;
  return is_full ? Finish::Length : Finish::NotYet;
}

}  // namespace flambeau
