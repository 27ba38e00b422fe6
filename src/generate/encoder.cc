#include "generate/encoder.h"

namespace flambeau {
namespace {

/// A step takes texts until it has this many tokens. More would hardly be faster, and would keep a
/// newcomer waiting.
constexpr int64_t kEncoderStepTokens = 512;

}  // namespace

std::span<const float> Encoder::Request::rows() const {
  if (!has_finished_) throw InputError("the texts are not encoded yet");
  if (failure_) std::rethrow_exception(failure_);
  return rows_;
}

Encoder::Encoder(std::shared_ptr<const Model> model, bool packs)
    : session_(std::move(model)), packs_(packs) {}

std::shared_ptr<Encoder::Request> Encoder::submit(std::vector<EncoderText> texts) {
  if (texts.empty()) throw InputError("expected at least one text");
  for (EncoderText& text : texts) {
    if (text.ids.empty()) throw InputError("a text needs at least one token");
    text.types.resize(text.ids.size());
    text.unpooled = std::clamp<int64_t>(text.unpooled, 0, std::ssize(text.ids) - 1);
  }
  const auto request = std::make_shared<Request>();
  request->texts_ = std::move(texts);
  const std::scoped_lock lock(mutex_);
  return queue_.emplace_back(request);
}

bool Encoder::step() {
  std::unique_lock lock(mutex_);
  if (is_in_turn_) {
    turn_ended_.wait(lock);
  } else if (const Batch batch = take_batch(); !batch.empty()) {
    is_in_turn_ = true;
    lock.unlock();
    deliver(batch);
    lock.lock();
    is_in_turn_ = false;
    turn_ended_.notify_all();
  }
  return is_in_turn_ || !queue_.empty();
}

Encoder::Statistics Encoder::statistics() const {
  const std::scoped_lock lock(mutex_);
  return {std::ssize(queue_), counts_.steps, counts_.tokens};
}

// The requests give one text each in turn, so that a large one does not hold up the others.
Encoder::Batch Encoder::take_batch() {
  queue_.remove_if([](const auto& x) { return x->is_cancelled_ || x->has_finished_; });
  Batch batch;
  int64_t tokens = 0;
  while (!queue_.empty() && tokens < kEncoderStepTokens && (packs_ || batch.empty())) {
    Request& next = *queue_.front();
    batch.emplace_back(queue_.front(), next.taken_);
    tokens += std::ssize(next.texts_[next.taken_++].ids);
    if (next.taken_ < next.texts_.size()) queue_.push_back(queue_.front());
    queue_.pop_front();
  }
  counts_.steps += batch.empty() ? 0 : 1;
  counts_.tokens += tokens;
  return batch;
}

OutputTensor Encoder::run(const Batch& batch) {
  Ints ids, types, owners, spans, pooled;
  for (const auto& [request, index] : batch) {
    const EncoderText& text = request->texts_[index];
    const int64_t first = std::ssize(ids), end = first + std::ssize(text.ids);
    ids = joined(std::move(ids), text.ids);
    types = joined(std::move(types), text.types);
    owners.resize(end, std::ssize(pooled) / 2);
    for (int64_t token = first; token < end; ++token) spans.insert(spans.end(), {first, end});
    pooled.insert(pooled.end(), {first + text.unpooled, end});
  }
  const int64_t tokens = std::ssize(ids);
  const std::array<TensorView, 5> inputs{{{ids.data(), DType::I64, {tokens}},
                                          {types.data(), DType::I64, {tokens}},
                                          {owners.data(), DType::I64, {tokens}},
                                          {spans.data(), DType::I64, {tokens, 2}},
                                          {pooled.data(), DType::I64, {std::ssize(batch), 2}}}};
  OutputTensor rows = std::move(session_.run(inputs).at(0));
  if (rows.dtype != DType::F32 || rows.shape.size() != 2 || rows.shape[0] != std::ssize(batch)) {
    throw FormatError("the encoder does not give a row of floats for each text");
  }
  return rows;
}

void Encoder::deliver(const Batch& batch) {
  try {
    const OutputTensor rows = run(batch);
    const auto* row = static_cast<const float*>(rows.memory.data());
    for (const auto& [request, index] : batch) {
      request->rows_.insert(request->rows_.end(), row, row + rows.shape[1]);
      row += rows.shape[1];
      if (index + 1 == request->texts_.size()) request->has_finished_ = true;
    }
  } catch (const std::exception&) {
    for (const auto& [request, index] : batch) {
      if (request->has_finished_) continue;
      request->failure_ = std::current_exception();
      request->has_finished_ = true;
    }
  }
}

}  // namespace flambeau
