// Emits a ready product.

#include "../aicore/resolve.hpp"
#include "device_check.hpp"
#include "fixed_product.hpp"
#include "host_files.hpp"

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

std::string epilogue_source(const FixedProduct& product) {
  using Kind = epilogue::Program::Kind;
  if (product.steps.empty()) return "";
  std::string lines =
      "\n  [[maybe_unused]] float unread = 0;  // Only the types and shapes of the arrays count.\n "
      " tw::epilogue::Program epilogue;\n  settings.epilogue = &epilogue;\n";
  for (std::size_t number = 0; const auto& step : product.steps) {
    const auto input = [&](std::size_t i) {
      return model::pto::joined("v", static_cast<int>(step.inputs[i]));
    };
    std::string call = "accumulator(";
    if (step.kind == Kind::scalar) {
      call = model::pto::joined("scalar(std::bit_cast<float>(",
                                std::bit_cast<std::uint32_t>(step.scalar), "U) /* ",
                                std::to_string(step.scalar), " */");
    } else if (step.kind == Kind::call) {
      call = model::pto::joined("call(tw::", detail::function_name(step));
      for (std::size_t i = 0; i < epilogue::Program::arity_of(step.number); ++i)
        call += ", " + input(i);
    } else if (step.kind != Kind::accumulator) {
      const auto& array = product.arrays[step.number];
      const ArrayLayout layout = array.layout({product.problem.shape, product.problem.batches});
      call = model::pto::joined(array.is_written ? "store(" + input(0) + ", " : "load(",
                                "tw::AnyOutput(&unread, ", detail::source_of(array.dtype),
                                ", tw::ArrayLayout(std::array<tw::Index, 3>{", layout.batch_count(),
                                ", ", layout.extent(1), ", ", layout.extent(0), "}))");
    }
    lines += model::pto::joined("  [[maybe_unused]] const auto v", number++, " = epilogue.", call,
                                ");\n");
  }
  return lines;
}

detail::HostFields host_fields(const FixedProduct& product) {
  using detail::source_of;
  using model::pto::joined;
  const auto& [shape, dtype, out_dtype, batches, weights, activations] = product.problem;
  const Choice& choice = product.settings.choice;
  const std::optional<Index> deepest = product.settings.on_chip.resident_depth;
  return {.type = "DeviceProduct",
          .problem = joined("tw::ops::aicore::Problem{", source_of(shape), ", ", source_of(dtype),
                            ", ", source_of(*out_dtype), ", ", batches, "}"),
          .more_settings = epilogue_source(product),
          .sizes = {{"M", shape.m}, {"N", shape.n}, {"K", shape.k}, {"BATCHES", batches}},
          .arguments = "{sizes[0], sizes[1], sizes[2]}, sizes[3]",
          .description = joined(
              "It is a product for ", product.settings.chip, ", with ", choice.pipeline, ", ",
              choice.schedule, " and an L1 tile of ", model::detail::shape_text(*choice.block),
              ".\nIt takes any M", deepest ? joined(" and N, and K up to ", *deepest) : ", N and K",
              product.steps.empty()
                  ? "."
                  : ". `tiling.hpp` has the epilogue, whose arrays keep each extent of 1.")};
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
    return DeviceProduct(product, *kernel);
  });
}

DeviceProduct::DeviceProduct(const std::shared_ptr<const FixedProduct>& product,
                             const DeviceKernel& kernel)
    : DeviceOperator(kernel, product->choices,
                     detail::host_files(kernel, product->settings, host_fields(*product))),
      product_(product) {}

Result<DeviceLaunch> DeviceProduct::tiling(GemmShape shape, Index batches) const {
  return kernel().tiling({shape, batches, *product_->settings.choice.workers});
}

Result<double> DeviceProduct::check(GemmShape shape, Index batches, Launcher launch) const {
  const Result<DeviceLaunch> planned = tiling(shape, batches);
  TILEWRIGHT_TRY(planned.status());
  return catching_refusal([&] {
    const auto [m, n, k] = shape;
    const DType dtype = product_->problem.dtype;
    detail::DeviceCheck arrays;
    const AnyArray a = arrays.add("a", dtype, ArrayLayout(std::array{batches, m, k}),
                                  3 / std::sqrt(static_cast<f32>(k)));
    const AnyArray b = arrays.add("b", dtype, ArrayLayout(std::array{batches, k, n}), 1);
    const AnyOutput out =
        arrays.add("out", *product_->problem.out_dtype, ArrayLayout(std::array{batches, m, n}), 1);
    std::vector<void*> terms;
    for (const FixedProduct::Array& own : product_->arrays)
      terms.push_back(arrays.add(own.name, own.dtype, own.layout({shape, batches}), 1).data());
    return arrays.run(*planned, launch, 0, [&] {
      const epilogue::Program program = product_->epilogue_for({shape, batches}, terms);
      Settings settings = product_->settings;
      settings.epilogue = product_->steps.empty() ? nullptr : &program;
      return matmul(a, b, out, settings).status();
    });
  });
}

}  // namespace tilewright::ops::aicore
