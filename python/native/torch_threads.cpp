// Runs operators on torch's threads. tilewright.torch._threads is the front.
//
// The OpenMP runtime is the one that torch has loaded, found by name: linking one could load a
// second. GNU's, LLVM's and Intel's all have GNU's entry point.

#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "module.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright::python {
namespace {

struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  int (*in_parallel)() = nullptr;
  int (*thread_number)() = nullptr;
  int (*team_size)() = nullptr;

  bool found() const {
    return parallel != nullptr && in_parallel != nullptr && thread_number != nullptr &&
           team_size != nullptr;
  }
};

/// It is written once, before any operator runs on torch's threads.
OpenMp openmp;

/// Finds OpenMP's functions where the dynamic linker did for `library`: among the global symbols,
/// and then in its own dependencies. It loads nothing.
bool find_openmp(const char* library) {
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    void* const global = dlsym(RTLD_DEFAULT, name);
    function = reinterpret_cast<Function*>(global != nullptr ? global : dlsym(handle, name));
  };
  find(openmp.parallel, "GOMP_parallel");
  find(openmp.in_parallel, "omp_in_parallel");
  find(openmp.thread_number, "omp_get_thread_num");
  find(openmp.team_size, "omp_get_num_threads");
  return openmp.found();
}

/// One parallel region. The runtime may give it fewer threads than were asked for.
struct Region {
  int count;
  TaskRef task;
  tilewright::detail::Interrupt* interrupt = tilewright::detail::current_interrupt();
  std::atomic<int> finished_helpers{0};
  tilewright::detail::FirstException failure{};
  tilewright::detail::WorkDone helpers_done{};

  static void work(void* data) {
    Region& region = *static_cast<Region*>(data);
    const tilewright::detail::InterruptScope scope(region.interrupt);
    const int number = openmp.thread_number();
    const int step = openmp.team_size();
    for (int index = number; index < region.count; index += step)
      region.failure.guard(region.task, index);

    // The caller waits here, as in the runtime's own barrier it could not pass on an interrupt.
    const int helpers = std::min(step, region.count) - 1;
    if (number == 0) {
      region.helpers_done.wait([&] { return region.finished_helpers == helpers; });
    } else if (number <= helpers && ++region.finished_helpers == helpers) {
      region.helpers_done.notify();
    }
  }
};

/// Runs tasks on torch's OpenMP threads, or for a torch without OpenMP, on a pool of the same size.
/// Like OpenMpExecutor, it uses only the calling thread in a parallel region or a forked child.
class TorchExecutor final : public Executor {
 public:
  int exchange_threads(int threads) { return std::exchange(threads_, threads); }

  int concurrency() const override {
    const bool alone =
        openmp.found() && (openmp.in_parallel() != 0 || tilewright::detail::fork_generation() != 0);
    return alone ? 1 : threads_;
  }

  void run(int count, TaskRef task) override {
    if (std::min(count, concurrency()) <= 1) return SerialExecutor{}.run(count, task);
    if (!openmp.found()) {
      static auto* const pool = new ThreadPool(1);
      pool->resize(threads_);
      return pool->run(count, task);
    }
    Region region{count, task};
    // Ask for the whole team, as a runtime that is asked for fewer threads ends the rest.
    openmp.parallel(&Region::work, &region, static_cast<unsigned>(threads_), 0);
    region.failure.rethrow();
  }

 private:
  int threads_ = 0;
};

/// Runs this thread's calls on `threads` of torch's threads, or with 0, on our own pool again.
/// Returns the previous setting.
int lend_threads(int threads) {
  thread_local TorchExecutor executor;
  tilewright::detail::lent_executor = threads > 0 ? &executor : nullptr;
  return executor.exchange_threads(std::clamp(threads, 0, max_threads));
}

}  // namespace

void bind_torch_threads(nanobind::module_& module) {
  module.def("_find_openmp", &find_openmp);
  module.def("_lend_threads", &lend_threads);
}

}  // namespace tilewright::python
