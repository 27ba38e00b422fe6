// Streams, events and graphs. Like PyTorch's, no stream waits for the default one.
#include "streams.h"

#include <bit>
#include <chrono>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "emulator.h"

// NOLINTBEGIN(readability-identifier-naming): cuda.h names these.
struct CUgraph_st {
  std::vector<std::function<void()>> work;
};
struct CUgraphExec_st : CUgraph_st {};

struct CUevent_st {
  CUstream stream = nullptr;
  int64_t position = 0;  ///< It is reached when the stream has done this much.
  bool keeps_time = false;
  std::chrono::steady_clock::time_point time;
};
// NOLINTEND(readability-identifier-naming)

namespace emulator {
namespace {

struct Stream {
  struct Work {
    std::function<void()> run;
    bool eager;
  };

  std::deque<Work> queue;
  int64_t done = 0;
  std::optional<CUgraph_st> capture;

  int64_t end() const { return done + std::ssize(queue); }

  void run_until(int64_t position) {
    while (!queue.empty() && (done < position || queue.front().eager)) {
      queue.front().run();
      queue.pop_front();
      ++done;
    }
  }

  void wait_until(int64_t position) {
    if (done < position) ++log().waits;
    run_until(position);
  }
};

std::map<CUstream, Stream>& streams() {
  static auto& all = *new std::map<CUstream, Stream>;
  return all;
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

CUresult enqueue(CUstream stream, std::function<void()> work, bool eager) {
  Stream& own = streams()[stream];
  if (own.capture) {
    own.capture->work.push_back(std::move(work));
  } else {
    log().streams.insert(stream);
    own.queue.push_back({std::move(work), eager});
    own.run_until(0);
  }
  return in_context();
}

CUresult add_node(CUgraphNode* node, CUgraph graph, std::span<const CUgraphNode> dependencies,
                  std::function<void()> work) {
  const auto last = [&] { return std::bit_cast<CUgraphNode>(graph->work.size()); };
  const bool follows_last = dependencies.size() == 1 && dependencies[0] == last();
  if (graph->work.empty() ? !dependencies.empty() : !follows_last) return CUDA_ERROR_INVALID_VALUE;
  graph->work.push_back(std::move(work));
  *node = last();
  return in_context();
}

bool is_captured(CUstream stream) { return streams()[stream].capture.has_value(); }

void wait_for(CUstream stream) { streams()[stream].wait_until(streams()[stream].end()); }

void wait_for_all() {
  for (auto& [handle, stream] : streams()) stream.wait_until(stream.end());
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuStreamSynchronize(CUstream stream) {
  const auto held = lock();
  if (is_captured(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  wait_for(stream);
  return in_context();
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  *event = new CUevent_st{.keeps_time = flags == CU_EVENT_DEFAULT};
  return (*event)->keeps_time || flags == CU_EVENT_DISABLE_TIMING ? in_context()
                                                                  : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuEventDestroy(CUevent event) {
  const auto held = lock();
  if (event->keeps_time) streams()[event->stream].run_until(event->position);
  delete event;
  return in_context();
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  const auto held = lock();
  if (event->keeps_time) {
    enqueue(stream, [event] { event->time = std::chrono::steady_clock::now(); });
  }
  event->stream = stream;
  event->position = streams()[stream].end();
  return in_context();
}
CUresult cuEventSynchronize(CUevent event) {
  const auto held = lock();
  streams()[event->stream].wait_until(event->position);
  return in_context();
}
#undef cuEventElapsedTime  // The name that CUDA 12 has.
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const auto held = lock();
  if (!start->keeps_time || !end->keeps_time) return CUDA_ERROR_INVALID_HANDLE;
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return streams()[end->stream].done < end->position ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  const auto held = lock();
  Stream& other = streams()[event->stream];
  if (other.done >= event->position) return in_context();
  return enqueue(stream, [&other, position = event->position] {
    if (other.done < position) other.run_until(position);
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const auto held = lock();
  *status = is_captured(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return in_context();
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  const auto held = lock();
  if (stream == nullptr || is_captured(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++log().captures;
  streams()[stream].capture.emplace();
  return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const auto held = lock();
  std::optional<CUgraph_st> captured = std::exchange(streams()[stream].capture, std::nullopt);
  if (!captured) return CUDA_ERROR_ILLEGAL_STATE;
  *graph = new CUgraph_st(std::move(*captured));
  return CUDA_SUCCESS;
}
CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  *graph = new CUgraph_st;
  return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  *instance = new CUgraphExec_st{*graph};
  return in_context();
}
CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  const auto held = lock();
  ++log().graphs;
  for (const std::function<void()>& work : instance->work) enqueue(stream, work);
  return in_context();
}
CUresult cuGraphExecDestroy(CUgraphExec instance) {
  delete instance;
  return in_context();
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
