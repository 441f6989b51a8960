#pragma once

#include "tilewright/gemm/backend.hpp"
#include "tilewright/gemm/groups.hpp"

namespace tilewright {

/// Several products of different shapes in one launch, balanced across the workers together. Each
/// is planned for its own shape, with the parts that a Gemm has.
template <class A, class B, class D, class Parts = detail::Composition<>>
class GroupedGemm {
  using Identity = epilogue::Accumulator<0>;

 public:
  using Pipeline = typename Parts::Pipeline;
  using Schedule = typename Parts::Schedule;

  template <class Part>
  using with =
      GroupedGemm<A, B, D, typename Parts::template With<std::remove_cvref_t<Part>, true>::Type>;

  GroupedGemm() = default;
  explicit GroupedGemm(const GemmOptions& options, const Pipeline& pipeline = {},
                       const Schedule& schedule = {})
      : backend_{options, pipeline, schedule} {}

  /// The arguments are `(a, b, out, groups)`, with RowGroups or DepthGroups and perhaps an epilogue
  /// after them; or `(count, product)`, where `product(g)` gives the Product of group g. That is
  /// called several times, and on any worker. A callback is told g as the place's batch.
  ///
  /// On an error, nothing has been written.
  Status run(const auto&... arguments) const { return run_in({}, arguments...); }

  /// Runs in the caller's workspace, which must have `workspace_size` bytes and be aligned to 64.
  Status run_in(std::span<std::byte> workspace, const auto&... arguments) const {
    return process({workspace, nullptr}, arguments...);
  }

  /// The bytes of scratch memory that `run` would use.
  Result<Index> workspace_size(const auto&... arguments) const {
    Index bytes = 0;
    TILEWRIGHT_TRY(process({{}, &bytes}, arguments...));
    return bytes;
  }

  /// Returns the error with which `run` would refuse these arguments, if any.
  Status can_implement(const auto&... arguments) const {
    return workspace_size(arguments...).status();
  }

 private:
  struct Purpose {
    std::span<std::byte> workspace;
    Index* size_only;  ///< If it is not null, it gets the workspace's size, and nothing runs.
    bool depth_varies = false;
  };

  template <class Groups, class E = Identity>
  Status process(Purpose purpose, const auto& a, const auto& b, const auto& out,
                 const Groups& groups, const E& epilogue = {}) const {
    purpose.depth_varies = std::same_as<Groups, DepthGroups>;
    return detail::with_arguments<A, B, D, Status>(
        a, b, out, epilogue, [&]<class Call>(const Call& whole) {
          static_assert(!Call::packed,
                        "Packed weights are one matrix; run them as a list of tw::Product.");
          TILEWRIGHT_TRY(
              detail::check_groups(whole, groups, detail::Backend<A, B, Parts>::reductions));
          const Index count = std::ssize(groups.offs);
          const auto run = [&] {
            return launch<Call>(purpose, count,
                                [&](Index group, FunctionRef<void(const Call&)> use) {
                                  use(detail::group_of(whole, groups, group));
                                });
          };
          if (purpose.size_only != nullptr) return run();
          TILEWRIGHT_TRY(
              with_reductions(epilogue, backend_.options.context.resolved_batch_invariant(), run));
          if (!purpose.depth_varies) {
            const Index used = count > 0 ? groups.offs.back() : 0;
            detail::zero_rows(whole.out, {used, whole.out.rows() - used});
          }
          return Status();
        });
  }

  template <class Function>
  Status process(const Purpose& purpose, Index count, const Function& product) const {
    if (count < 0) return invalid_value("there are ", count, " products; it must be at least 0");
    if (count == 0) return {};
    const auto with_product = [&](Index group, const auto& function) {
      const auto& [a, b, out, epilogue] = product(group);
      return detail::with_arguments<A, B, D, Status>(a, b, out, epilogue, function);
    };
    return with_product(0, [&]<class Call>(const Call& /*first*/) {
      for (Index group = 0; group < count; ++group) {
        const Status status = with_product(group, [](const Call& call) {
          TILEWRIGHT_TRY(detail::check_dimensions("out", call.out.layout(), std::nullopt));
          return call.check(detail::Reductions::refused);
        });
        if (!status.ok())
          return Status(status.code(), "in product ", group, ", ", status.message());
      }
      const auto visit = [&](Index group, FunctionRef<void(const Call&)> use) {
        static_cast<void>(with_product(group, [&](Call call) {
          call.origin = {group, 0};
          use(call);
          return Status();
        }));
      };
      TILEWRIGHT_TRY(detail::with_table<Range>(count, [&](std::span<Range> written) {
        return detail::check_products_disjoint(count, visit, written);
      }));
      return launch<Call>(purpose, count, visit);
    });
  }

  template <class Call>
  Status launch(const Purpose& purpose, Index count, detail::GroupCalls<Call> groups) const {
    return detail::with_table<detail::GemmJob>(count, [&](std::span<detail::GemmJob> jobs) {
      const Result<int> workers = backend_.plan_groups(jobs, groups, purpose.depth_varies);
      TILEWRIGHT_TRY(workers.status());
      const detail::GemmMemory memory(jobs, *workers);
      if (purpose.size_only != nullptr) {
        *purpose.size_only = memory.bytes();
        return Status();
      }
      TILEWRIGHT_TRY(memory.check(purpose.workspace));
      return backend_.launch(jobs, memory, groups, true, purpose.workspace.data());
    });
  }

  detail::Backend<A, B, Parts> backend_;
};

}  // namespace tilewright
