#pragma once

#include <exception>
#include <span>

#include "tensors.hpp"
#include "tilewright/runtime/executor.hpp"

// ggml's own CPU back end. It computes the nodes that we leave to it, and lends us its threads.

namespace tilewright::ggml {

/// Thrown when ggml's CPU code fails, or its abort callback stops it.
struct CpuFailure : std::exception {
  ggml_status status;

  explicit CpuFailure(ggml_status own) : status(own) {}
  const char* what() const noexcept override { return ggml_status_to_string(status); }
};

/// Returns null if no CPU back end is registered.
ggml_backend_dev_t cpu_device();

/// Whether ggml binds a thread to a NUMA node whenever it begins a graph, and frees it at the end.
bool cpu_binds_threads();

/// A graph of some existing nodes, in the given order.
class CpuGraph {
 public:
  explicit CpuGraph(std::span<const Node> nodes);

  ggml_cgraph* get() const { return graph_; }

 private:
  ggml_context_ptr memory_;
  ggml_cgraph* graph_;
};

/// An instance of the CPU back end. As an Executor, it runs tasks as a custom node of a ggml graph.
/// Our operators and the nodes left to ggml thereby share a pool, with or without OpenMP.
class Cpu final : public Executor {
 public:
  explicit Cpu(int threads);

  void set_threads(int threads);
  void set_abort_callback(ggml_abort_callback callback, void* data);
  void compute(const CpuGraph& graph);

  int concurrency() const override { return threads_; }
  void run(int count, TaskRef task) override;

 private:
  struct Launch;
  struct FreePool {
    void operator()(ggml_threadpool* pool) const;
  };

  int threads_ = 0;
  int pool_threads_ = 0;
  std::unique_ptr<ggml_threadpool, FreePool> pool_;
  ggml_backend_ptr backend_;
  Launch* launch_ = nullptr;
  ggml_context_ptr launch_memory_;
  CpuGraph launch_graph_;
};

}  // namespace tilewright::ggml
