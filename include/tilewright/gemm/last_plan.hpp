#pragma once

#include "tilewright/device/options.hpp"
#include "tilewright/gemm/plan.hpp"

namespace tilewright::detail {

/// Caches one thread's last plan for one composition, for calls that take microseconds. A repeated
/// call then skips fitting a decision to its shape, and the plan stays in the workers' caches.
class LastPlan {
 public:
  /// Returns `use(plan)` for the plan of `work`. On a miss, `make` gives the recipe, which must
  /// depend on nothing but `work` and `options`.
  template <class Make, class Use>
  Status with(const block::Workload& work, const GemmOptions& options, const Make& make,
              const Use& use) {
    const Result<Executor*> executor = options.context.resolved_executor();
    TILEWRIGHT_TRY(executor.status());
    const Setting setting{
        options.context.isa, (*executor)->concurrency(), options.context.resolved_batch_invariant(),
        options.context.resolved_fast_math(), options.tuning != nullptr ? options.tuning->id() : 0};
    if (!plan_ || work != work_ || setting != setting_) {
      const auto recipe = make();
      TILEWRIGHT_TRY(recipe.status());
      plan_.emplace(*recipe);
      work_ = work;
      setting_ = setting;
    }
    const Lease lease(in_use_);
    return use(*plan_);
  }

  /// Whether `with` may be called: not with a forced choice, nor from inside a call that uses it.
  bool serves(const GemmOptions& options) const { return !in_use_ && options.choice == Choice{}; }

 private:
  struct Setting {
    std::optional<Isa> isa;
    int threads = 0;
    bool batch_invariant = false;
    bool fast_math = false;
    Index tuning = 0;

    bool operator==(const Setting&) const = default;
  };

  struct Lease {
    explicit Lease(bool& flag) : in_use(flag) { in_use = true; }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { in_use = false; }

    bool& in_use;
  };

  bool in_use_ = false;  // It is kept off the plan's cache lines, which the workers cache.
  block::Workload work_;
  Setting setting_;
  alignas(cache_line_bytes) std::optional<GemmPlan> plan_;
};

}  // namespace tilewright::detail
