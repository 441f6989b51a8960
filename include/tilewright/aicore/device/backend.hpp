#pragma once

#include "tilewright/aicore/device/request.hpp"
#include "tilewright/gemm/backend.hpp"
#include "tilewright/runtime/allocation.hpp"

namespace tilewright::detail {

/// How a Gemm or a GroupedGemm plans and launches on the model of a chip.
template <class A, class B, class Parts, ChipTag Target>
class Backend<A, B, Parts, Target> {
  using Pipeline = typename Parts::Pipeline;
  using Schedule = typename Parts::Schedule;
  using GemmRecipe = kernel::detail::GemmRecipe;
  using Request = aicore::detail::Request;

  static constexpr bool has_types =
      std::same_as<B, Quantized> || (std::same_as<A, B> && (Element<A> || std::same_as<A, i8>));
  static constexpr bool has_policy = requires(const Pipeline& part) {
    aicore::detail::policies_of(part);
  };
  static_assert(has_types,
                "A chip multiplies A and B of one type: f16, bf16, f32 or i8. Or B is Quantized.");
  static_assert(has_policy,
                "On a chip, the pipeline is Small, Pingpong, Preload, PreloadAsync or ResidentA, "
                "or is made of one.");

  static_assert(std::same_as<typename Parts::Copies, tile::Copies>,
                "A chip has its own copies; to replace them, give the pipeline a chip_loop.");

 public:
  static constexpr Reductions reductions = Reductions::refused;

  GemmOptions options;
  Pipeline pipeline;
  Schedule schedule;

  template <class Call>
  Result<GemmRecipe> recipe(const Call& call) const {
    return recipe_for(call, true);
  }

  template <class Call>
  Status with_plan(const Call& call, FunctionRef<Status(const GemmPlan&)> use) const {
    const Result<GemmRecipe> made = recipe_for(call, false);
    return made.ok() ? use(GemmPlan(*made)) : made.status();
  }

  template <class Call>
  Result<int> plan_groups(std::span<GemmJob> jobs, GroupCalls<Call> groups,
                          bool /*depth_varies*/) const {
    if (jobs.empty()) return 1;
    return with_request<Result<int>>(
        std::ssize(jobs), groups, [&](const Request& request) { return request.plan(jobs, true); });
  }

  Status check_target(const GemmRecipe& recipe) const {
    const bool replaced = options.on_chip != nullptr && options.on_chip->chip;
    return recipe.chip == (replaced ? options.on_chip->chip->name : Target::chip.name)
               ? Status()
               : refuse_target(recipe);
  }

  template <class Call>
  Status launch(std::span<const GemmJob> jobs, const GemmMemory& memory, GroupCalls<Call> groups,
                bool /*grouped*/, std::byte* workspace) const {
    if (jobs.empty()) return {};
    return with_request<Status>(std::ssize(jobs), groups, [&](const Request& request) {
      Result<aicore::Report> report = request.run(jobs, memory, workspace);
      TILEWRIGHT_TRY(report.status());
      if (options.on_chip != nullptr && options.on_chip->report != nullptr)
        *options.on_chip->report = std::move(*report);
      return Status();
    });
  }

 private:
  template <class Call>
  Result<GemmRecipe> recipe_for(const Call& call, bool proved) const {
    const auto only = [&](Index /*group*/, FunctionRef<void(const Call&)> use) { use(call); };
    return with_request<Result<GemmRecipe>, Call>(
        1, only, [&](const Request& request) -> Result<GemmRecipe> {
          GemmJob job{};
          TILEWRIGHT_TRY(request.plan({&job, 1}, proved).status());
          return job.recipe;
        });
  }

  template <class Outcome, class Call>
  Outcome with_request(Index count, GroupCalls<Call> groups, const auto& use) const {
    if constexpr (has_types && has_policy) {
      return catching_refusal([&]() -> Outcome {
        std::vector<aicore::detail::Product> products;
        for (Index group = 0; group < count; ++group) {
          groups(group,
                 [&](const Call& call) { products.push_back(product_of(call, groups, group)); });
        }
        return with_schedules(schedule, [&](Schedules schedules) {
          return use(Request(Target::chip, options, aicore::detail::policies_of(pipeline),
                             schedules, std::move(products)));
        });
      });
    } else {
      return Status();  // This avoids further errors after the static_assert.
    }
  }

  /// Returns B as [N, K] weights: one for each matrix of `out`, or one for all.
  template <class Source>
  std::vector<aicore::Weights> weights_of(const Source& b, const AnyOutput& out) const {
    std::vector<aicore::Weights> all;
    if constexpr (std::convertible_to<Source, AnyArray>) {
      for (Index i = 0; i < (b.layout().batch_count() > 1 ? out.layout().batch_count() : 1); ++i)
        all.push_back({b.from(out.layout().batch_index(i), 0, b.layout().matrix()).transposed()});
    } else {
      all.push_back(aicore::detail::value_of(aicore::weights_for_chip(WeightView(b))));
    }
    for (aicore::Weights& own : all) {
      if (options.on_chip != nullptr && options.on_chip->layout_b)
        own.format = options.on_chip->layout_b;
    }
    return all;
  }

  template <class Call>
  auto fused_product_of(const Call& call, const aicore::detail::Product& product) const {
    if (!product.formula || call.origin) {
      throw Refusal(invalid_value(
          "on a chip, a product with a prologue, quantised weights or a second product cannot be "
          "grouped, or have an epilogue with nodes of your own"));
    }
    auto fused = std::make_shared<aicore::detail::FusedProduct>(
        aicore::detail::FusedProduct{.x = {call.a},
                                     .norm = aicore::detail::norm_of(call.prologue),
                                     .weights = weights_of(call.b[0], call.out),
                                     .out = call.out,
                                     .formula = *product.formula});
    if (call.b.count > 1) fused->second = weights_of(call.b[1], call.out);
    if constexpr (Call::quantized) {
      if (call.a_scales)
        fused->x = aicore::detail::value_of(
            aicore::detail::activations_of(call.a, *call.a_scales, fused->weights[0]));
    }
    return fused;
  }

  /// A group's arguments live only during a call of `groups`, so `apply` asks for them again.
  template <class Call>
  aicore::detail::Product product_of(const Call& call, GroupCalls<Call> groups, Index group) const {
    aicore::detail::Product product{
        call.workload(), call.a, {}, call.out, call.origin.value_or(epilogue::detail::Origin{})};
    product.describe(call.epilogue);
    if (Call::quantized || call.b.count > 1 || call.prologue) {
      product.fused = fused_product_of(call, product);
      return product;
    }
    if constexpr (Call::packed) {
      const aicore::Weights weights = weights_of(call.b[0], call.out)[0];
      product.b = weights.codes.transposed();
      product.unpacked_b = weights.storage;
    } else {
      product.b = call.b[0];
    }
    product.apply = [groups, group](const RowMajor<f32>& sums, const Place& place,
                                    const AnyOutput& to) {
      groups(group, [&](const Call& own) {
        using Out = decltype(own.out);
        const Out typed = [&] {
          if constexpr (std::same_as<Out, AnyOutput>) {
            return to;
          } else {
            return to.as<typename Out::Value>();
          }
        }();
        epilogue::detail::Writer(own.epilogue, typed, false, {}, std::same_as<A, i8>)
            .template write<arch::Portable>({sums, sums}, place);
      });
    };
    if constexpr (requires { pipeline.on_finished; })
      product.on_finished = std::cref(pipeline.on_finished);
    return product;
  }
};

}  // namespace tilewright::detail
