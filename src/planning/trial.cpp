#include "trial.hpp"

#include <random>

#include "tilewright/ops/formats.hpp"

namespace tilewright::ops::detail {

Result<Trial> Trial::of(const ProductKind& kind, const Context& context) {
  const auto [m, n, k] = kind.shape;
  Trial trial(context);
  const Result<AnyOutput> a = trial.new_matrix(m, k, kind.a);
  TILEWRIGHT_TRY(a.status());
  const Result<AnyOutput> out = trial.new_matrix(m, n, kind.a);
  TILEWRIGHT_TRY(out.status());
  trial.a_ = *a;
  trial.out_ = *out;

  // A model's weights come from memory, so a large B rotates through more copies than L3 holds.
  Index bytes = n * k * element_bytes(kind.b);
  const auto add_quantized = [&]() -> Status {
    Result<Weights> weights = sample_weights(kind.format, kind.shape.n, kind.shape.k, context);
    TILEWRIGHT_TRY(weights.status());
    bytes = trial.packed_.emplace_back(std::move(*weights)).bytes();
    return {};
  };
  if (!kind.format.empty()) TILEWRIGHT_TRY(add_quantized());
  const Index cold_bytes = std::min<Index>(4 * caches().l3, Index{1} << 30);
  const Index copies = bytes > caches().l2 ? ceil_div(cold_bytes, bytes) : 1;
  while (std::ssize(trial.plain_) + std::ssize(trial.packed_) < copies) {
    if (!kind.format.empty()) {
      TILEWRIGHT_TRY(add_quantized());
      continue;
    }
    const bool by_rows = kind.b_storage == block::Storage::rows;
    const Result<AnyOutput> b = trial.new_matrix(by_rows ? k : n, by_rows ? n : k, kind.b);
    TILEWRIGHT_TRY(b.status());
    if (kind.b_storage != block::Storage::panels) {
      trial.plain_.emplace_back(by_rows ? b->transposed() : *b);
      continue;
    }
    Result<Weights> packed = ops::pack(*b, context);
    TILEWRIGHT_TRY(packed.status());
    trial.packed_.push_back(std::move(*packed));
    trial.memory_.pop_back();
  }
  return trial;
}

Result<AnyOutput> Trial::new_matrix(Index rows, Index columns, DType dtype) {
  Result<Buffer> buffer = Buffer::allocate(rows * columns * element_bytes(dtype), "tuning");
  TILEWRIGHT_TRY(buffer.status());
  std::byte* const data = memory_.emplace_back(std::move(*buffer)).data();
  with_element(dtype, [&]<class T>(T) {
    constexpr Index period = 4099;
    T* const values = reinterpret_cast<T*>(data);
    std::minstd_rand generator;
    std::uniform_real_distribution<f32> uniform(-1, 1);
    for (Index i = 0; i < rows * columns; ++i) {
      if (i % period == 0) tilewright::detail::poll_interrupt(period);
      values[i] = i < period ? T(uniform(generator)) : values[i - period];
    }
  });
  return AnyOutput(data, dtype, ArrayLayout(std::array{rows, columns}));
}

Status Trial::run(const Choice& choice) {
  const std::size_t copy = calls_++ % (plain_.size() + packed_.size());
  const LinearWeights b = plain_.empty() ? LinearWeights(packed_[copy]) : plain_[copy];
  static const Tuning none({});
  return linear(a_, b, out_, {.execution = {context_, choice, &none}});
}

}  // namespace tilewright::ops::detail
