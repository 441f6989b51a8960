#include "probes.hpp"

#include "tilewright/arch/targets.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright::bench {
namespace {

/// Takes results, so that the loops that make them are not optimised away.
std::atomic<f32> sink;

/// Deals `pieces` to whichever threads are free, as the operators do.
template <class Piece>
Status for_each_piece(Index pieces, std::optional<Isa> cap, const Piece& piece) {
  const Result<Executor*> executor = default_executor();
  TILEWRIGHT_TRY(executor.status());
  const Result<Isa> isa = AllTargets::choose(cap);
  TILEWRIGHT_TRY(isa.status());
  std::atomic<Index> next{0};
  (*executor)->run((*executor)->concurrency(), [&](int /*worker*/) {
    for (Index number = next++; number < pieces; number = next++) {
      AllTargets::dispatch(*isa, [&](auto target) { piece(target, number); });
    }
  });
  return {};
}

/// Operands that vary, as a CPU clocks higher on zeros.
template <class T>
void fill_chaotically(std::span<T> values) {
  f32 value = 0.37F + sink * 0;
  for (T& element : values) {
    value = 3.99F * value * (1 - value);
    element = T(value - 0.5F);
  }
}

// These return the operations done.

template <class Atom>
Index multiply_in_registers() {
  using V = typename Atom::Target::Vector;
  constexpr Index sums = Atom::rows * Atom::vectors;
  constexpr Index steps = 4096;
  std::array<typename Atom::Operand, 4 * V::lanes> values;
  fill_chaotically<typename Atom::Operand>(values);

  Atom::Target::enter([=, data = reinterpret_cast<const f32*>(values.data())]() TILEWRIGHT_INLINE {
    const V operands[2] = {V::load(data), V::load(data + V::lanes)};
    V sum[sums];
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < sums; ++i) sum[i] = V::splat(static_cast<f32>(i));
    for (Index step = 0; step < steps; ++step) {
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < sums; ++i) {
        // Without a fused instruction, the compiler would hoist a product that does not change.
        const bool fused = Atom::Target::isa != Isa::portable;
        sum[i] = Atom::step(fused ? operands[i % 2] : sum[i], operands[i / 2 % 2],
                            fused ? sum[i] : operands[0]);
      }
    }
    TILEWRIGHT_UNROLL
    for (Index i = 1; i < sums; ++i) sum[0] = sum[0] + sum[i];
    sink.store(sum_lanes(sum[0]), std::memory_order_relaxed);
  });
  return 2 * steps * sums * V::lanes * Atom::depth;
}

/// From L1, which a matrix unit reads as it multiplies.
template <class MatrixUnit>
Index multiply_on_matrix_unit() {
  constexpr Index size = MatrixUnit::most_rows;
  constexpr Index steps = 4096;
  alignas(cache_line_bytes) std::array<bf16, size * MatrixUnit::most_depth> values;
  alignas(cache_line_bytes) std::array<f32, size * size> sums{};
  fill_chaotically<bf16>(values);
  const MatrixUnit unit(size, size, MatrixUnit::most_depth);
  unit.start(sums.data(), size, true);
  for (Index step = 0; step < steps; ++step)
    unit.template step<true>(values.data(), MatrixUnit::most_depth, values.data(),
                             std::ssize(values) / 2);
  unit.finish(sums.data(), size);
  sink.store(sums[0], std::memory_order_relaxed);
  return 2 * steps * size * size * MatrixUnit::most_depth;
}

/// Each sum serves as its own weights, so that the compiler cannot hoist a product.
template <class Atom>
Index multiply_bytes_in_registers() {
  using V = typename Atom::V;
  constexpr Index sums = 12;
  constexpr Index steps = 8192;
  constexpr Index unrolled = 8;  // g++ copies every sum once in each turn of the loop.
  std::array<f32, V::lanes> values;
  fill_chaotically<f32>(values);

  Atom::Target::enter([data = values.data()]() TILEWRIGHT_INLINE {
    const V activations = V::load(data);
    V sum[sums];
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < sums; ++i) sum[i] = activations * V::splat(static_cast<f32>(i));
    for (Index turn = 0; turn < steps / unrolled; ++turn) {
      TILEWRIGHT_UNROLL
      for (Index step = 0; step < unrolled; ++step) {
        TILEWRIGHT_UNROLL
        for (V& own : sum) own = Atom::add_product(own, own, activations);
      }
    }
    TILEWRIGHT_UNROLL
    for (Index i = 1; i < sums; ++i) sum[0] = sum[0] ^ sum[i];
    sink.store(sum_lanes(sum[0] & arch::from_bits<V>(0x3fffffff)), std::memory_order_relaxed);
  });
  return 2 * steps * sums * V::lanes * 4;
}

/// A matrix unit for bytes has twice the rate of AMX's for bf16, or of Arm's dot product.
template <class Target>
Index multiply_bytes() {
  using Atom = typename Target::template ByteAtomFor<15>;
  using Bf16Atom = typename Target::template AtomFor<bf16, bf16>;
  if constexpr (arch::HasMatrixUnit<Bf16Atom>) {
    return 2 * multiply_on_matrix_unit<typename Bf16Atom::MatrixUnit>();
  } else if constexpr (arch::HasMatrixUnit<Atom>) {
    return 2 * multiply_bytes_in_registers<typename Atom::Base>();
  } else {
    return multiply_bytes_in_registers<Atom>();
  }
}

template <class Target, Index Streams>
void read_streams(const f32* data, Index count, Index distance) {
  using V = typename Target::Vector;
  constexpr Index line = 16;
  Target::enter([=]() TILEWRIGHT_INLINE {
    const Index length = count / Streams;
    V bits = V::splat(0);
    for (Index offset = 0; offset < length; offset += line) {
      TILEWRIGHT_UNROLL
      for (Index stream = 0; stream < Streams; ++stream) {
        const f32* address = data + stream * length + offset;
        if (distance != 0) __builtin_prefetch(address + distance / bytes_of<f32>, 0, 2);
        bits = bits | V::load(address);  // One vector brings in the whole line.
      }
    }
    sink.store(sum_lanes(if_equal(bits, bits, V::splat(0), V::splat(1))),
               std::memory_order_relaxed);
  });
}

}  // namespace

Result<double> multiply_at_peak(DType dtype, Index rounds, Isa cap) {
  std::atomic<Index> operations{0};
  TILEWRIGHT_TRY(for_each_piece(rounds, cap, [&]<class Target>(Target, Index) {
    if (is_byte(dtype)) {
      operations += multiply_bytes<Target>();
      return;
    }
    operations += with_element(dtype, []<class T>(T) {
      using Atom = typename Target::template AtomFor<T, T>;
      if constexpr (arch::HasMatrixUnit<Atom>) {
        return multiply_on_matrix_unit<typename Atom::MatrixUnit>();
      } else {
        return multiply_in_registers<Atom>();
      }
    });
  }));
  return static_cast<double>(operations);
}

Status read_at_peak(std::span<const f32> memory, Index streams, Index distance, Index passes) {
  // Not a power of two, so that the streams fall in different cache sets.
  constexpr Index piece = 8 * 16 * 4099;
  const Range all{0, round_down(std::ssize(memory), 8 * 16)};
  const Index pieces = ceil_div(all.size, piece);
  return for_each_piece(pieces * passes, std::nullopt, [&]<class Target>(Target, Index number) {
    const Range part = all.part(number % pieces * piece, piece);
    with_constant<4>(std::bit_width(static_cast<std::uint64_t>(streams)),
                     [&]<Index Bits>(Int<Bits>) {
                       read_streams<arch::Plain<Target>, Index{1} << (Bits - 1)>(
                           memory.data() + part.begin, part.size, distance);
                     });
  });
}

}  // namespace tilewright::bench
