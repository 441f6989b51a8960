// Emits a ready product, and checks a device's results for it.

#include <random>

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
  FixedProduct product{
      {problem.shape, problem.dtype, problem.out_dtype.value_or(result_type(problem.dtype, given)),
       problem.batches},
      {model::find_chip(given.chip)->name,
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

/// A matrix of random numbers, on the host.
class HostArray {
 public:
  HostArray(DType dtype, const ArrayLayout& layout, f32 largest, std::mt19937& random)
      : program_(model::chips[0], 1),
        array_(program_.allocate("an array", dtype, model::Format::row, layout)) {
    std::uniform_real_distribution<f32> number(dtype == DType::u8 ? 0 : -largest, largest);
    std::vector<f32> values(static_cast<std::size_t>(layout.extent(0) * layout.extent(1)));
    for (Index i = 0; i < layout.batch_count(); ++i) {
      std::ranges::generate(values, [&] { return number(random); });
      model::write_tile(values, array_.matrix(i));
    }
    view_ = AnyOutput(array_.first.storage, dtype, layout);
  }

  const AnyOutput& view() const { return view_; }

  /// Returns the bytes of a copy for the device.
  std::span<std::byte> copy_as(const model::DeviceArray& wanted) {
    copy_ = program_.convert("a copy", view_, wanted.format);
    return {copy_.first.storage, static_cast<std::size_t>(wanted.bytes)};
  }

  /// Returns how far the copy is from this, relative to the largest finite element.
  double difference() const {
    double largest = std::numeric_limits<f32>::min();
    double most = 0;
    for (Index i = 0; i < view_.layout().batch_count(); ++i) {
      const std::vector<f32> theirs = model::read_tile<f32>(copy_.matrix(i));
      for (auto other = theirs.begin();
           const double own : model::read_tile<f32>(array_.matrix(i))) {
        const double found = *other++;
        if (std::isfinite(own)) largest = std::max(largest, std::abs(own));
        if (own == found || (std::isnan(own) && std::isnan(found))) continue;
        most = std::isnan(own - found) ? std::numeric_limits<double>::infinity()
                                       : std::max(most, std::abs(own - found));
      }
    }
    return most / largest;
  }

  /// Allows for sums in another order, and for the last place of the type.
  double tolerance() const {
    const DType dtype = view_.dtype();
    return dtype == DType::i32 ? 0
                               : 1e-4 + (dtype == DType::f32   ? 0
                                         : dtype == DType::f16 ? 0x1p-10
                                                               : 0x1p-7);
  }

 private:
  model::Program program_;
  model::GlobalArray array_;
  model::GlobalArray copy_;
  AnyOutput view_;
};

}  // namespace

Result<DeviceProduct> emit(const Problem& problem, const Settings& settings) {
  return catching_refusal([&]() -> Result<DeviceProduct> {
    if (!problem.weights.empty())
      return invalid_value("a product with quantised weights cannot be emitted");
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
    Result<DeviceKernel> kernel = DeviceKernel::emit("product", product->choices.tiling.l1, record,
                                                     product->settings.on_chip);
    TILEWRIGHT_TRY(kernel.status());
    return DeviceProduct(product, std::move(*kernel));
  });
}

const Run& DeviceProduct::choices() const { return product_->choices; }

Result<DeviceLaunch> DeviceProduct::tiling(GemmShape shape, Index batches) const {
  return kernel_.tiling({shape, batches, *product_->settings.choice.workers});
}

Result<double> DeviceProduct::check(GemmShape shape, Index batches, Launcher launch) const {
  const Result<DeviceLaunch> planned = tiling(shape, batches);
  TILEWRIGHT_TRY(planned.status());
  return catching_refusal([&]() -> Result<double> {
    const auto [m, n, k] = shape;
    const DType dtype = product_->problem.dtype;
    std::mt19937 random(1);  // NOLINT(cert-msc*)
    std::map<std::string, HostArray> arrays;
    const auto add = [&](const std::string& name, DType type, const ArrayLayout& layout,
                         f32 largest) {
      return arrays.try_emplace(name, type, layout, is_element(type) ? largest : 4, random)
          .first->second.view();
    };
    const AnyArray a =
        add("a", dtype, ArrayLayout(std::array{batches, m, k}), 3 / std::sqrt(static_cast<f32>(k)));
    const AnyArray b = add("b", dtype, ArrayLayout(std::array{batches, k, n}), 1);
    const AnyOutput out =
        add("out", *product_->problem.out_dtype, ArrayLayout(std::array{batches, m, n}), 1);
    std::vector<void*> terms;
    for (const FixedProduct::Array& own : product_->arrays)
      terms.push_back(add(own.name, own.dtype, own.layout({shape, batches}), 1).data());

    std::vector<std::span<std::byte>> copies;
    for (const model::DeviceArray& own : planned->arrays) {
      if (!own.workspace_offset) copies.push_back(arrays.at(own.name).copy_as(own));
    }
    TILEWRIGHT_TRY(launch(*planned, copies));

    const epilogue::Program program = product_->epilogue_for({shape, batches}, terms);
    Settings settings = product_->settings;
    settings.epilogue = product_->steps.empty() ? nullptr : &program;
    TILEWRIGHT_TRY(matmul(a, b, out, settings).status());
    double most = 0;
    for (const model::DeviceArray& own : planned->arrays) {
      if (own.workspace_offset || !own.is_written) continue;
      const HostArray& result = arrays.at(own.name);
      const double difference = result.difference();
      if (difference > result.tolerance())
        return invalid_value(own.name, " differs from the model's by ", std::to_string(difference),
                             " of its largest element");
      most = std::max(most, difference);
    }
    return most;
  });
}

}  // namespace tilewright::ops::aicore
