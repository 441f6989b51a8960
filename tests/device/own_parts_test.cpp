// What a user may bring: a target with no integer operations, an epilogue, and a weight format.

#include <pthread.h>

#include "support/matrix.hpp"
#include "tilewright/tilewright.hpp"

namespace tilewright::test {
namespace {

/// One lane, with only what the concept Vector asks for.
struct Single {
  static constexpr Index lanes = 1;
  f32 raw;

  static Single splat(f32 x) { return {x}; }
  static Single of(std::uint32_t bits) { return {std::bit_cast<f32>(bits)}; }
  static Single load(const Element auto* address) { return {read_element(address)}; }
  static void transpose(std::array<Single, 1>& /*square*/) {}
  void store(Element auto* address) const { write_element(address, raw); }
  std::uint32_t bits() const { return std::bit_cast<std::uint32_t>(raw); }

  template <int Bits>
  Single shift_left() const {
    return of(bits() << Bits);
  }
  template <int Bits>
  Single shift_right() const {
    return of(bits() >> Bits);
  }
};

#define OPERATION [[maybe_unused]] Single
OPERATION operator+(Single x, Single y) { return {x.raw + y.raw}; }
OPERATION operator-(Single x, Single y) { return {x.raw - y.raw}; }
OPERATION operator*(Single x, Single y) { return {x.raw * y.raw}; }
OPERATION operator/(Single x, Single y) { return {x.raw / y.raw}; }
OPERATION operator&(Single x, Single y) { return Single::of(x.bits() & y.bits()); }
OPERATION operator|(Single x, Single y) { return Single::of(x.bits() | y.bits()); }
OPERATION operator^(Single x, Single y) { return Single::of(x.bits() ^ y.bits()); }
OPERATION multiply_add(Single x, Single y, Single z) { return x * y + z; }
OPERATION square_root(Single x) { return {std::sqrt(x.raw)}; }
OPERATION at_most(Single x, Single bound) { return {std::min(x.raw, bound.raw)}; }
OPERATION at_least(Single x, Single bound) { return {std::max(x.raw, bound.raw)}; }
OPERATION if_less(Single x, Single y, Single then, Single no) { return x.raw < y.raw ? then : no; }
OPERATION if_equal(Single x, Single y, Single then, Single no) {
  return x.raw == y.raw ? then : no;
}
f32 sum_lanes(Single x) { return x.raw; }

struct Scalars {
  using Vector = Single;

  template <class A, class B>
  using AtomFor = arch::FloatAtom<Scalars>;

  static constexpr Isa isa = Isa::portable;
  static constexpr Index tile_rows = 2;
  static constexpr Index tile_vectors = 2;
  static constexpr Index tile_steps = 1;

  static bool available() { return true; }
  static void enter(const auto& function) { function(); }
};

TEST(OwnParts, ATargetNeedsNoIntegerOperations) {
  const TestMatrix a = TestMatrix(7, 40).randomize(1);
  const TestMatrix b = TestMatrix(40, 19).randomize(2);
  const TestMatrix out(7, 19);
  using Own = Gemm<f32, f32, void>::with<Targets<Scalars>>;
  const Own gemm({.choice = {.schedule = "split_k", .block = GemmShape{7, 19, 8}, .workers = 3}});
  ASSERT_OK(gemm.run(a.matrix(), b.matrix(), out.array()));
  EXPECT_TRUE(is_product(out, a, b));
}

/// It knows only of floats.
struct Copy {
  static Status status() { return {}; }
  static int products() { return 1; }
  static bool is_identity() { return false; }
  static void for_each_operand(const auto& /*visit*/) {}

  template <class Target>
  void apply(const epilogue::Tile& finished, const AnyOutput& output) const {
    output.visit(finished.place,
                 [&](const auto& out) { tile::copy<Target>(finished.sums[0], out); });
  }
};

TEST(OwnParts, AnEpilogueIsGivenIntegersOnlyIfItAsks) {
  const TestMatrix a = TestMatrix(1, 1).randomize(1);
  i8 out = 0;
  const Status status =
      Gemm<f32, f32, void>{}.can_implement(a.matrix(), a.matrix(), row_major(&out, 1, 1), Copy{});
  EXPECT_TRUE(
      fails_with(status, "out is i8; it must be f32, f16 or bf16", StatusCode::invalid_type));
}

/// Three bits, with a field that has the name of a format's constant.
struct Int3 {
  static constexpr std::string_view name = "int3";

  formats::PerColumn<f16> scale;
  formats::PerColumn<u8> zero;
  formats::Codes<3> codes;
  static constexpr std::tuple fields{&Int3::scale, &Int3::zero};

  template <class V>
  TILEWRIGHT_INLINE formats::ScaleAndZero<V> scaling(Index /*group*/, Index column) const {
    return {formats::load<V>(scale, column), formats::load<V>(zero, column)};
  }
};

void run_on_small_stack(std::function<void()> function) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  pthread_t thread;
  const auto start = [](void* own) -> void* {
    return (*static_cast<std::function<void()>*>(own))(), nullptr;
  };
  ASSERT_EQ(pthread_create(&thread, &attributes, start, &function), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

TEST(OwnParts, AFormatRunsInGroupsWithinTheDocumentedStack) {
  constexpr Index n = 21, k = 96;
  const auto code = [](Index row, Index column) { return (3 * row + column * column) % 8; };
  const auto weights =
      QuantizedWeights::pack<Int3>(n, k, [&](Int3& block, Index column, Index row, Index first) {
        u8 codes[32];
        for (Index i = 0; i < 32; ++i) codes[i] = static_cast<u8>(code(row, first + i));
        block.codes.set(column, codes);
        block.scale[static_cast<std::size_t>(column)] = f16(0.5F);
        block.zero[static_cast<std::size_t>(column)] = static_cast<u8>(row % 5);
      });
  const TestMatrix b = TestMatrix(k, n).fill(
      [&](Index i, Index j) { return static_cast<f32>(code(j, i) - j % 5) / 2; });

  const auto activations = [](Index m) {
    return TestMatrix(m, k).fill(
        [](Index i, Index j) { return static_cast<f32>(j % 32 == 0 ? 127 : (i * j) % 99 - 50); });
  };
  const std::array xs{activations(1), activations(30)};
  const std::array outs{TestMatrix(1, n), TestMatrix(30, n)};
  run_on_small_stack([&] {
    EXPECT_OK(GroupedGemm<f32, Quantized, f32>{}.run(2, [&](Index group) {
      const auto i = static_cast<std::size_t>(group);
      return Product{xs[i].matrix(), *weights, outs[i].matrix()};
    }));
  });
  for (std::size_t i = 0; i < xs.size(); ++i) EXPECT_TRUE(is_product(outs[i], xs[i], b));
}

}  // namespace
}  // namespace tilewright::test
