#include "cpu.hpp"

#include <atomic>

#include "ggml-cpu.h"

namespace tilewright::ggml {
namespace {

/// The CPU back end may itself be a plug-in, so its functions are looked up and not linked.
template <class Function>
Function* cpu_function(const char* name) {
  void* const address =
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu_device()), name);
  if (address == nullptr) throw std::runtime_error(std::string("ggml's CPU code lacks ") + name);
  return reinterpret_cast<Function*>(address);
}

Node custom_node(ggml_context* memory, ggml_custom_op_t function, void* data) {
  ggml_tensor* const node = ggml_custom_4d(memory, GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, function,
                                           GGML_N_TASKS_MAX, data);
  node->flags |= GGML_TENSOR_FLAG_COMPUTE;
  return node;
}

}  // namespace

ggml_backend_dev_t cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

bool cpu_binds_threads() {
  return cpu_function<decltype(ggml_is_numa)>("ggml_backend_cpu_is_numa")();
}

CpuGraph::CpuGraph(std::span<const Node> nodes)
    : memory_(make_context(nodes.size())),
      graph_(ggml_new_graph_custom(memory_.get(), nodes.size(), false)) {
  for (const Node node : nodes) ggml_graph_add_node(graph_, const_cast<ggml_tensor*>(node));
}

/// The tasks of one call of `run`.
struct Cpu::Launch {
  int count;
  TaskRef task;
  std::atomic_flag has_failed{};
  std::exception_ptr failure{};

  /// No exception may pass through ggml's C code.
  static void run_share(ggml_tensor* /*node*/, int thread, int threads, void* current) noexcept {
    Launch& launch = **static_cast<Launch**>(current);
    const Range own = tasks_of(thread, threads, launch.count);
    try {
      for (Index index = own.begin; index < own.end(); ++index)
        launch.task(static_cast<int>(index));
    } catch (...) {
      if (!launch.has_failed.test_and_set()) launch.failure = std::current_exception();
    }
  }
};

void Cpu::FreePool::operator()(ggml_threadpool* pool) const {
  cpu_function<decltype(ggml_threadpool_free)>("ggml_threadpool_free")(pool);
}

Cpu::Cpu(int threads)
    : backend_(ggml_backend_dev_init(cpu_device(), nullptr)),
      launch_memory_(make_context(1)),
      launch_graph_(std::array{custom_node(launch_memory_.get(), &Launch::run_share, &launch_)}) {
  if (!backend_) throw CpuFailure(GGML_STATUS_ALLOC_FAILED);
  set_threads(threads);
}

void Cpu::set_threads(int threads) {
  threads = std::clamp(threads, 1, GGML_MAX_N_THREADS);
  if (threads == threads_) return;
  if (threads > pool_threads_) {
    ggml_threadpool_params wanted = ggml_threadpool_params_default(threads);
    decltype(pool_) pool(
        cpu_function<decltype(ggml_threadpool_new)>("ggml_threadpool_new")(&wanted));
    cpu_function<decltype(ggml_backend_cpu_set_threadpool)>("ggml_backend_cpu_set_threadpool")(
        backend_.get(), pool.get());
    pool_ = std::move(pool);
    pool_threads_ = threads;
  }
  cpu_function<decltype(ggml_backend_cpu_set_n_threads)>("ggml_backend_set_n_threads")(
      backend_.get(), threads);
  threads_ = threads;
}

void Cpu::set_abort_callback(ggml_abort_callback callback, void* data) {
  cpu_function<decltype(ggml_backend_cpu_set_abort_callback)>("ggml_backend_set_abort_callback")(
      backend_.get(), callback, data);
}

void Cpu::compute(const CpuGraph& graph) {
  const ggml_status status = ggml_backend_graph_compute(backend_.get(), graph.get());
  if (status != GGML_STATUS_SUCCESS) throw CpuFailure(status);
}

void Cpu::run(int count, TaskRef task) {
  if (count <= 1 || launch_ != nullptr) return SerialExecutor().run(count, task);
  Launch launch{count, task};
  launch_ = &launch;
  const ggml_status status = ggml_backend_graph_compute(backend_.get(), launch_graph_.get());
  launch_ = nullptr;
  if (launch.failure) std::rethrow_exception(launch.failure);
  if (status != GGML_STATUS_SUCCESS) throw CpuFailure(status);
}

}  // namespace tilewright::ggml
