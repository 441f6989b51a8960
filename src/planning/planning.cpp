#include "planning.hpp"

#include "tilewright/core/checks.hpp"
#include "tilewright/kernel/quantized_operands.hpp"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/tuning.hpp"

namespace tilewright::ops {
namespace {

/// A node in the list of tunings. None is ever freed, so calls can use them without a lock.
struct KeptTuning {
  Tuning tuning;
  const KeptTuning* earlier;
};

std::atomic<const KeptTuning*> chosen_tuning{nullptr};

Result<const Tuning*> tuning_from_environment() {
  const char* path = std::getenv("TILEWRIGHT_TUNING");
  if (path == nullptr || *path == '\0') return nullptr;
  Result<Tuning> loaded = load_tuning(path);
  if (!loaded.ok()) return invalid_value("TILEWRIGHT_TUNING: ", loaded.status().message());
  return new Tuning(std::move(*loaded));
}

/// Builds the request for quantised weights. A small sample describes the format to the planner.
Result<tilewright::detail::PlanRequest> quantized_request(const ProductKind& kind,
                                                          block::Workload work,
                                                          const Execution& execution) {
  if (kind.b_storage != block::Storage::panels)
    return invalid_value("b is ", kind.format, ", so its layout must be packed");
  const Result<Weights> sample =
      sample_weights(kind.format, tile::panel_width, 1024, execution.context);
  TILEWRIGHT_TRY(sample.status());
  kernel::detail::QuantizedOperands{{}, {{quantized_source(*sample->quantized())}}}.describe(work);
  work.shape.k = round_up(kind.shape.k, formats::unit_depth);
  return tilewright::detail::request_for<detail::Parts, f32, Quantized>(
      work, execution, pipeline::Auto::pipelines, schedule::Auto::schedules);
}

}  // namespace

void use_tuning(Tuning tuning) {
  auto* const kept = new KeptTuning{std::move(tuning), nullptr};
  kept->earlier = chosen_tuning.exchange(kept);
}

Result<const Tuning*> default_tuning() {
  if (const KeptTuning* kept = chosen_tuning) return &kept->tuning;
  static const auto& from_environment = *new Result<const Tuning*>(tuning_from_environment());
  return from_environment;
}

Result<Execution> detail::with_default_tuning(const Execution& execution) {
  if (execution.tuning != nullptr) return execution;
  const Result<const Tuning*> tuning = default_tuning();
  TILEWRIGHT_TRY(tuning.status());
  return Execution{execution.context, execution.choice, *tuning};
}

Result<tilewright::detail::PlanRequest> detail::request_for(const ProductKind& kind,
                                                            const Execution& execution) {
  using tilewright::detail::real;
  const auto [m, n, k] = kind.shape;
  const auto counted = [](Index size) { return real(std::max<Index>(size, 1)); };
  if (std::min({m, n, k}) < 0 ||
      counted(m) * counted(n) * counted(k) > real(tilewright::detail::max_elements)) {
    return invalid_value(
        "the shape is ", m, "x", n, "x", k,
        "; no size may be negative, and the product of those above 0 must stay within 2^52");
  }
  TILEWRIGHT_TRY(tilewright::detail::check_type("a", kind.a, tilewright::detail::Kinds::floats));
  TILEWRIGHT_TRY(tilewright::detail::check_type("b", kind.b, tilewright::detail::Kinds::floats));
  if (kind.b_storage == block::Storage::scattered)
    return invalid_value("b_storage is scattered; it must be rows, columns or panels");
  const auto form = [](DType dtype, block::Storage storage, Index stride) {
    return block::OperandForm{dtype, storage,
                              block::aliases_in_cache(stride * element_bytes(dtype))};
  };
  const Index b_stride = kind.b_storage == block::Storage::rows      ? n
                         : kind.b_storage == block::Storage::columns ? k
                                                                     : 0;
  const block::Workload work{.shape = kind.shape,
                             .a = form(kind.a, block::Storage::rows, m > 1 ? k : 0),
                             .b = form(kind.b, kind.b_storage, b_stride),
                             .output_holds_sums = kind.a == DType::f32};
  if (!kind.format.empty()) return quantized_request(kind, work, execution);
  return with_element(kind.a, [&]<class A>(A) {
    return with_element(kind.b, [&]<class B>(B) {
      return tilewright::detail::request_for<Parts, A, B>(
          work, execution, pipeline::Auto::pipelines, schedule::Auto::schedules);
    });
  });
}

}  // namespace tilewright::ops
