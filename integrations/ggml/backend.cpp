// The back end: it records each of ggml's graphs once, and replays it for as long as ggml reuses
// it.

#include <map>

#include "buffers.hpp"
#include "device.hpp"
#include "errors.hpp"
#include "ggml-backend-impl.h"
#include "recording.hpp"

namespace tilewright::ggml {
namespace {

class Backend {
 public:
  Cpus cpus;
  int threads = *get_num_threads();  // llama.cpp's image and audio encoders never set it.

  static Backend& of(ggml_backend_t backend) { return *static_cast<Backend*>(backend->context); }

  /// The scheduler calls this for each part of a new graph, before it gives the tensors memory.
  /// It plans that memory anew if the number of dependencies changes, so idle nodes get theirs too.
  void prepare(const ggml_cgraph& graph, const ggml_backend_graph_optimize_params& allocator) {
    recordings_.clear();
    for (const Step& step : steps_of(Nodes(graph, Nodes::Idle::kept))) {
      if (step.fused.empty()) continue;
      for (const Node input : step.inputs()) {
        if (owner_of(input)->buffer != nullptr) continue;
        allocator.add_alloc_dep(allocator.user_data, const_cast<ggml_tensor*>(input),
                                const_cast<ggml_tensor*>(step.result));
      }
    }
  }

  Status compute(const ggml_cgraph& graph) {
    cpus.team.set_threads(threads);
    const std::pair setting(threads, packing_generation());
    if (std::exchange(setting_, setting) != setting) recordings_.clear();
    if (const auto found = recordings_.find(graph.uid); found != recordings_.end())
      return found->second->replay();

    Result<std::unique_ptr<Recording>> recording = Recording::record(Nodes(graph), cpus);
    TILEWRIGHT_TRY(recording.status());
    TILEWRIGHT_TRY((*recording)->replay());
    if (graph.uid != 0) recordings_.emplace(graph.uid, std::move(*recording));
    return {};
  }

 private:
  std::pair<int, std::uint64_t> setting_;  // What the recordings were recorded for.
  std::map<std::uint64_t, std::unique_ptr<Recording>> recordings_;
};

ggml_backend_i backend_functions() {
  ggml_backend_i own{};
  own.get_name = [](ggml_backend_t backend) { return ggml_backend_dev_name(backend->device); };
  own.free = [](ggml_backend_t backend) {
    delete &Backend::of(backend);
    delete backend;
  };
  own.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
    return guarded([&] { return Backend::of(backend).compute(*graph); });
  };
  own.graph_optimize = [](ggml_backend_t backend, ggml_cgraph* graph,
                          ggml_backend_graph_optimize_params* allocator) {
    guarded([&] {
      Backend::of(backend).prepare(*graph, *allocator);
      return Status();
    });
  };
  return own;
}

}  // namespace

ggml_backend_t make_backend() {
  static ggml_guid guid{0x5b, 0x1e, 0xc7, 0x42, 0x9d, 0x30, 0x4f, 0x86,
                        0xa1, 0x77, 0x0c, 0xe3, 0x68, 0xd4, 0x2b, 0x95};
  ggml_backend_t backend = nullptr;
  guarded([&] {
    backend = new ggml_backend{&guid, backend_functions(), device(), new Backend};
    return Status();
  });
  return backend;
}

void set_threads(ggml_backend_t backend, int threads) { Backend::of(backend).threads = threads; }

void set_abort_callback(ggml_backend_t backend, ggml_abort_callback callback, void* data) {
  guarded([&] {
    Backend::of(backend).cpus.team.set_abort_callback(callback, data);
    return Status();
  });
}

}  // namespace tilewright::ggml
