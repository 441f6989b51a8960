// This file has `simulate` and `explain`, which time a product without computing it.

#include "../planning/explaining.hpp"
#include "tilewright/core/checks.hpp"
#include "tilewright/runtime/allocation.hpp"
#include "timed_product.hpp"

namespace tilewright::ops::aicore {
namespace {

namespace model = tilewright::aicore;
using model::Format;
using tilewright::detail::catching_refusal;
using tilewright::detail::GemmJob;
using tilewright::detail::real;

Status check_size(const Problem& problem) {
  constexpr Index largest = Index{1} << 24;
  constexpr double most_bytes = 0x1p36;
  const auto [m, n, k] = problem.shape;
  for (const auto& [name, size] :
       {std::pair{"m", m}, {"n", n}, {"k", k}, {"batches", problem.batches}}) {
    if (size < 0 || size > largest)
      return invalid_value(name, " is ", size, "; it must be from 0 to ", largest);
  }
  const double elements =
      real(problem.batches) * (real(m) * real(k) + real(k) * real(n) + real(m) * real(n));
  if (elements * real(element_bytes(problem.dtype)) <= most_bytes) return {};
  return invalid_value("the product is ", m, "x", n, "x", k,
                       "; its arrays must fit in 64 GiB of GM");
}

/// A product's job, and the description of it that the caller gets.
struct Planned {
  GemmJob job;
  Run run;
};

/// Plans the request's one product, and leaves the report empty.
Result<Planned> plan_product(const detail::Request& request) {
  GemmJob job{};
  TILEWRIGHT_TRY(request.plan({&job, 1}, false).status());
  const Result<Tiling> tiling = request.tiling_of(job.recipe);
  TILEWRIGHT_TRY(tiling.status());
  return Planned{job, {{}, GemmPlan(job.recipe).choice(), *tiling}};
}

/// Plans the request's one product, and runs it.
Result<Planned> run_planned(const Result<detail::Request>& request) {
  TILEWRIGHT_TRY(request.status());
  Result<Planned> planned = plan_product(*request);
  TILEWRIGHT_TRY(planned.status());
  const std::span jobs(&planned->job, 1);
  const tilewright::detail::GemmMemory memory(jobs, static_cast<int>(jobs[0].recipe.grid.workers));
  Result<Report> report = request->run(jobs, memory, nullptr);
  TILEWRIGHT_TRY(report.status());
  planned->run.report = std::move(*report);
  return planned;
}

/// Adds each work item's times to the explanation. Without an epilogue, FIX has exactly one
/// operation for each item, so its spans say when the items end.
Status list_work(const Planned& timed, double cycles_per_microsecond, Explanation& explanation) {
  const Report& report = timed.run.report;
  std::vector<std::deque<double>> ends(static_cast<std::size_t>(report.cores));
  for (const model::Span& span : report.spans) {
    if (span.port.pipe == model::Pipe::fix)
      model::detail::nth(ends, span.port.cube()).push_back(span.end * cycles_per_microsecond);
  }
  const kernel::detail::GemmRecipe& recipe = timed.job.recipe;
  const auto next_end = [&](Index core, const schedule::WorkItem& /*item*/, double /*begin*/) {
    std::deque<double>& own = model::detail::nth(ends, core);
    const double end = own.front();
    own.pop_front();
    return end;
  };
  return ops::detail::list_work(
      recipe, model::detail::nth(detail::Schedules::schedules, recipe.schedule_number),
      report.start_microseconds * cycles_per_microsecond, next_end, explanation);
}

Result<detail::Request> request_of(model::detail::Product product, const Settings& settings) {
  const Result<model::Chip> chip = model::find_chip(settings.chip);
  TILEWRIGHT_TRY(chip.status());
  return detail::Request(*chip, {.choice = settings.choice, .on_chip = &settings.on_chip},
                         model::detail::policies_of(pipeline::Auto{}), detail::Schedules::schedules,
                         {std::move(product)});
}

/// Returns the Settings' epilogue, once it has been checked against the output.
const epilogue::Program& epilogue_of(const Settings& settings, const AnyArray& out) {
  static const epilogue::Program none{};
  const epilogue::Program& program = settings.epilogue != nullptr ? *settings.epilogue : none;
  detail::require_ok(program.status());
  detail::require(program.products() == 1, "the epilogue reads 2 products; it must read 1");
  for (const epilogue::Operand& operand : program.operands())
    detail::require_ok(tilewright::detail::check_operand_shape(operand, out.layout()));
  return program;
}

model::detail::FusedProduct quantized_product(const Problem& problem, const Settings& settings) {
  const auto [m, n, k] = problem.shape;
  const Types types{problem.dtype, problem.out_dtype, problem.weights, problem.activations};
  detail::require(problem.batches <= 1 << 16, "batches is ", problem.batches,
                  "; with quantised weights it must be at most 65536");
  detail::Placeholders arrays;
  const AnyOutput out = arrays.array("out", detail::result_type(types), {problem.batches, m, n});
  model::detail::FusedProduct product{.x = arrays.activations(types, problem.batches, m, k),
                                      .activations = problem.activations,
                                      .out = out,
                                      .formula = detail::formula_of(epilogue_of(settings, out))};
  while (std::ssize(product.weights) < std::max<Index>(problem.batches, 1))
    product.weights.push_back(arrays.weights(types, n, k, settings));
  return product;
}

}  // namespace

namespace detail {

Status check_types(DType operands, DType out, const Settings& settings) {
  if (out == DType::i32 && settings.epilogue != nullptr && !settings.epilogue->is_identity())
    return invalid_type(
        "out is i32, which is exact, and an epilogue works in f32; with one it must be a float, i8 "
        "or u8");
  if (!is_element(operands) && operands != DType::i8)
    return invalid_type("the operands are ", name_of(operands),
                        "; on a chip they must be f16, bf16, f32 or i8");
  return tilewright::detail::check_type("out", out,
                                        operands == DType::i8 ? tilewright::detail::Kinds::numbers
                                                              : tilewright::detail::Kinds::floats);
}

Result<Request> request_for(model::detail::FusedProduct fused, const Settings& settings) {
  const ChipWeights& weights = fused.weights[0];
  const AnyArray x = fused.x.values;
  const bool rounds = is_element(x.dtype()) && value_of(model::detail::rounding_for(
                                                   weights, fused.activations, settings.on_chip)) !=
                                                   model::detail::Rounding::none;
  // The tiles are chosen for the type that the cube multiplies.
  const DType dtype = rounds                                                 ? DType::i8
                      : weights.scales || x.dtype() == weights.codes.dtype() ? x.dtype()
                                                                             : DType::f32;
  const GemmShape shape{fused.weights.size() > 1 ? fused.out.rows() : view(fused.out).height(),
                        weights.n(), weights.k};
  model::detail::Product product{
      {shape, 1, 1, {dtype}, {dtype}},
      AnyArray(nullptr, dtype, ArrayLayout(std::array{shape.m, shape.k})),
      {},
      fused.out};
  product.fused = std::make_shared<model::detail::FusedProduct>(std::move(fused));
  return request_of(std::move(product), settings);
}

Result<Run> run_request(const Result<Request>& request) {
  Result<Planned> planned = run_planned(request);
  TILEWRIGHT_TRY(planned.status());
  return std::move(planned->run);
}

Result<Request> request_for(const Problem& problem, const Settings& settings) {
  if (!problem.weights.empty()) {
    TILEWRIGHT_TRY(check_size(problem));
    return request_for(quantized_product(problem, settings), without_arithmetic(settings));
  }
  if (settings.on_chip.fp8_activations || problem.activations > ActivationFormat::floating)
    return invalid_value("activations is for quantised weights");
  const DType out = problem.out_dtype.value_or(aicore::result_type(problem.dtype, settings));
  TILEWRIGHT_TRY(check_types(problem.dtype, out, settings));
  TILEWRIGHT_TRY(check_size(problem));

  const auto [m, n, k] = problem.shape;
  const auto without_data = [&](DType dtype, Index rows, Index columns) {
    return AnyOutput(nullptr, dtype, ArrayLayout(std::array{problem.batches, rows, columns}));
  };
  const epilogue::Program& program = epilogue_of(settings, without_data(out, m, n));
  const block::Workload work{
      problem.shape,      problem.batches,
      program.products(), {problem.dtype},
      {problem.dtype},    program.is_identity() && out == model::sum_type(problem.dtype)};
  model::detail::Product product{work, without_data(problem.dtype, m, k),
                                 without_data(problem.dtype, k, n), without_data(out, m, n)};
  product.describe(program);
  return request_of(std::move(product), without_arithmetic(settings));
}

Result<Run> resolve(const Problem& problem, const Settings& settings) {
  const Result<Request> request = request_for(problem, settings);
  TILEWRIGHT_TRY(request.status());
  const Result<Planned> planned = plan_product(*request);
  TILEWRIGHT_TRY(planned.status());
  return planned->run;
}

}  // namespace detail

Result<Format> parse_layout(std::string_view name, std::string_view source) {
  for (const Format format : {Format::row, Format::col, Format::zN, Format::nZ}) {
    if (name == name_of(format)) return format;
  }
  return invalid_value(source, " is '", name, "'; on a chip it must be one of row, col, zN, nZ");
}

DType result_type(DType operands, const Settings& settings) {
  if (is_element(operands)) return operands;
  return settings.epilogue != nullptr ? DType::f32 : DType::i32;
}

Result<Run> simulate(const Problem& problem, const Settings& settings) {
  return catching_refusal(
      [&] { return detail::run_request(detail::request_for(problem, settings)); });
}

Result<Explanation> explain(const Problem& problem, const Settings& settings) {
  if (!problem.weights.empty())
    return invalid_value("explain is for plain products; simulate and tune take quantised weights");
  return catching_refusal([&]() -> Result<Explanation> {
    const Result<detail::Request> request = detail::request_for(problem, settings);
    TILEWRIGHT_TRY(request.status());
    const auto ranked = request->rank_candidates();
    TILEWRIGHT_TRY(ranked.status());
    const double cycles_per_microsecond = 1000 * request->chip().gigahertz;
    std::vector<Explanation::Alternative> alternatives;
    for (const model::detail::Candidate& candidate : *ranked) {
      GemmJob job{};
      TILEWRIGHT_TRY(request->plan({&job, 1}, candidate).status());
      alternatives.push_back(
          {GemmPlan(job.recipe).choice(), candidate.microseconds * cycles_per_microsecond});
    }

    Settings best = settings;
    best.choice = alternatives.front().choice;
    best.on_chip.sample = false;  // Every item's time is listed.
    const Result<Planned> timed = run_planned(detail::request_for(problem, best));
    TILEWRIGHT_TRY(timed.status());
    Explanation explanation{{.alternatives = alternatives}, GemmPlan(timed->job.recipe)};
    TILEWRIGHT_TRY(list_work(*timed, cycles_per_microsecond, explanation));
    explanation.cycles = timed->run.report.microseconds * cycles_per_microsecond;
    explanation.reason = ops::detail::reason_for_parts(settings.choice, explanation) +
                         " On this model of " + std::string(request->chip().name) + " it takes " +
                         std::to_string(std::lround(timed->run.report.microseconds)) +
                         " µs, and is " + std::string(timed->run.report.bound()) + "-bound.";
    return explanation;
  });
}

}  // namespace tilewright::ops::aicore
