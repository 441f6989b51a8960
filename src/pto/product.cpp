// Emits a ready product.

#include "../aicore/resolve.hpp"
#include "fixed_product.hpp"

namespace tilewright::ops::aicore {
namespace detail {

std::string_view function_name(const epilogue::Program::Step& call) {
  constexpr auto names =
      std::apply([](const auto&... function) { return std::array{function.name...}; },
                 epilogue::detail::functions);
  return names.at(call.number);
}

epilogue::Program FixedProduct::epilogue_for(const Sizes& sizes,
                                             std::span<void* const> data) const {
  using Kind = epilogue::Program::Kind;
  epilogue::Program program;
  tilewright::aicore::Recording nowhere(sizes, {}, {});
  for (const auto& step : steps) {
    const auto array = [&] {
      return AnyOutput(data.empty() ? nowhere.matrix<f32>(1, 1).data() : data[step.number],
                       arrays[step.number].dtype, arrays[step.number].layout(sizes));
    };
    if (step.kind == Kind::accumulator) program.accumulator();
    if (step.kind == Kind::scalar) program.scalar(step.scalar);
    if (step.kind == Kind::load) program.load(array(), arrays[step.number].name);
    if (step.kind == Kind::store) program.store(step.inputs[0], array(), arrays[step.number].name);
    if (step.kind == Kind::call)
      program.call(function_name(step),
                   std::span(step.inputs).first(epilogue::Program::arity_of(step.number)));
  }
  return program;
}

}  // namespace detail

namespace {

namespace model = tilewright::aicore;
using detail::FixedProduct;
using tilewright::detail::catching_refusal;
using tilewright::detail::require_ok;

/// Keeps an epilogue's steps, less those that only copy, and the kinds of its arrays.
void keep_epilogue(const epilogue::Program& program, FixedProduct& product) {
  using Value = epilogue::Program::Value;
  std::vector<Value> moved;
  for (auto step : program.steps()) {
    for (Value& input : step.inputs)
      input = moved.empty() ? Value{} : moved[static_cast<std::size_t>(input)];
    const bool copies = step.kind == epilogue::Program::Kind::copy;
    moved.push_back(copies ? step.inputs[0] : static_cast<Value>(product.steps.size()));
    if (!copies) product.steps.push_back(step);
  }
  if (!moved.empty() && static_cast<std::size_t>(moved.back()) + 1 != product.steps.size())
    model::pto::refuse("the epilogue's last step must compute its result");
  for (const epilogue::Operand& own : program.operands()) {
    if (own.reduction) model::pto::refuse("an epilogue that reduces cannot be emitted");
    const std::array varies{own.written || own.array.layout().batch_count() > 1,
                            own.written || own.array.rows() > 1,
                            own.written || own.array.columns() > 1};
    product.arrays.push_back({model::pto::joined("array_", product.arrays.size() + 1),
                              own.array.dtype(), own.written, varies});
  }
}

FixedProduct fixed_product(const Problem& problem, const Settings& given) {
  const Result<Run> run = detail::resolve(problem, given);
  require_ok(run.status());
  const auto& [dtype, buffering, l1, l0, a_depth, hf32] = run->tiling;
  const model::Options& on_chip = given.on_chip;
  const Result<model::Chip> chip = model::find_chip(on_chip.chip ? on_chip.chip->name : given.chip);
  require_ok(chip.status());
  FixedProduct product{
      {problem.shape, problem.dtype, problem.out_dtype.value_or(result_type(problem.dtype, given)),
       problem.batches},
      {chip->name,
       run->choice,
       {.l0_tile = l0,
        .layout_a = on_chip.layout_a,
        .layout_b = on_chip.layout_b,
        .hf32 = hf32,
        .split_tail = on_chip.split_tail,
        .through_ub = on_chip.through_ub,
        .unit_flag = buffering.unit_flag,
        .shuffle_k = buffering.shuffle_k,
        .padding = buffering.padding,
        .across_blocks = buffering.across_blocks,
        .l0a_stages = buffering.l0a_stages,
        .l0b_stages = buffering.l0b_stages,
        .l0c_stages = buffering.l0c_stages,
        .preload_stages = buffering.preload_stages}}};
  if (buffering.resident_a && run->choice.schedule != schedule::SingleCoreSplitK<>::name)
    product.settings.on_chip.resident_depth = round_up(a_depth, l0.k);
  if (given.epilogue != nullptr) keep_epilogue(*given.epilogue, product);
  product.choices = *run;
  return product;
}

/// Returns whether it takes no more than a few seconds.
bool is_quick_to_record(const model::Sizes& sizes, GemmShape l0) {
  const auto [m, n, k] = sizes.shape;
  return sizes.batches * ceil_div(m, l0.m) * ceil_div(n, l0.n) * ceil_div(k, l0.k) <= 1 << 17;
}

}  // namespace

Result<DeviceProduct> emit(const Problem& problem, const Settings& settings) {
  return catching_refusal([&]() -> Result<DeviceProduct> {
    if (!problem.weights.empty())
      return invalid_value("a product of FP8, MX or other quantised weights cannot be emitted");
    if (std::min({problem.shape.m, problem.shape.n, problem.shape.k, problem.batches}) == 0)
      return invalid_value("an empty product cannot be emitted");
    const auto product = std::make_shared<const FixedProduct>(fixed_product(problem, settings));
    const auto record = [product](model::Recording& recording) {
      const epilogue::Program program = product->epilogue_for(recording);
      Settings own = product->settings;
      own.choice.workers = recording.cores;
      own.on_chip = *recording.options().on_chip;
      own.epilogue = product->steps.empty() ? nullptr : &program;
      return simulate({recording.shape, product->problem.dtype, product->problem.out_dtype,
                       recording.batches},
                      own)
          .status();
    };
    const auto emit_with = [&](std::span<const model::Sizes> also) {
      return DeviceKernel::emit("product", product->choices.tiling.l1, record,
                                product->settings.on_chip, also);
    };
    const model::Sizes own{problem.shape, problem.batches, *product->settings.choice.workers};
    Result<DeviceKernel> kernel = emit_with({});
    if (kernel.ok() && is_quick_to_record(own, product->choices.tiling.l0) &&
        !kernel->tiling(own).ok())
      kernel = emit_with({&own, 1});
    TILEWRIGHT_TRY(kernel.status());
    return DeviceProduct(product, std::move(*kernel));
  });
}

const Run& DeviceProduct::choices() const { return product_->choices; }

Result<DeviceLaunch> DeviceProduct::tiling(GemmShape shape, Index batches) const {
  return kernel_.tiling({shape, batches, *product_->settings.choice.workers});
}

}  // namespace tilewright::ops::aicore
