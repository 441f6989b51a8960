#pragma once

#include "tilewright/device/sliced_gemm.hpp"
#include "tilewright/device/transposed_weights.hpp"
#include "tilewright/kernel/page_operations.hpp"

namespace tilewright {

namespace aicore {
class Worker;
}

/// How `Worker::stage` makes its copy.
struct StageOptions {
  /// The type of the weights that it will multiply. If they and the view are bf16, so is the copy.
  std::optional<DType> weights{};

  std::optional<IndexList> rows{};  ///< If given, only these rows of the view are copied.

  /// Any Prologue, such as a Norm, for each row. It is borrowed.
  std::optional<detail::AnyPrologue> prologue{};

  /// Promises that the copy depends only on the item's batch and rows, so that the worker may keep
  /// the one that it made for its last item.
  bool reusable = false;
};

/// The rows that a worker has staged, as a left operand.
class Staged {
 public:
  Index height() const { return copy_.rows(); }
  Index width() const { return copy_.columns(); }

 private:
  template <class Parts>
  friend class Worker;
  friend class aicore::Worker;

  Staged(const AnyOutput& copy, Index number) : copy_(copy), number_(number) {}

  AnyOutput copy_;
  Index number_;
};

namespace detail {

template <class Parts>
class Launcher;
template <class Parts>
class LaunchChooser;
template <class Parts>
class PlannedLaunch;

template <class X>
inline constexpr bool is_operand = std::same_as<X, Tile>;
template <class T>
inline constexpr bool is_operand<View<T>> = true;
template <class X>
inline constexpr bool is_operand<Transposed<X>> = true;

template <class B>
inline constexpr bool is_weights = false;
template <class Kind>
inline constexpr bool is_weights<TransposedWeights<Kind>> = true;

/// What planning a launch finds out about its products, for all the workers.
template <class Parts>
struct LaunchProducts {
  SlicedGemm<void, Parts> gemm;

  /// Products of staged rows have memory of their own, where those rows stay once quantised.
  Index staged_bytes = 0;
  Index other_bytes = 0;

  /// The operand types of the first product, for a trace.
  std::string_view a = "none";
  std::string_view b = "none";
};

}  // namespace detail

/// What the body of a launch computes with. docs/tile_operations.md lists its operations. Those
/// here multiply, and the others are inherited from the kernel layer.
template <class Parts = detail::Composition<>>
class Worker : public kernel::PageOperations<typename Parts::TargetList> {
  using Base = kernel::PageOperations<typename Parts::TargetList>;
  using Access = detail::TileAccess;
  using Pass = kernel::detail::Pass;
  using Gemm = detail::SlicedGemm<void, Parts>;

  /// The item's batch and row, which of the item's stagings it is, and the shape of the copy.
  using StagingKey = std::array<Index, 5>;

  using Base::elements, Base::require, Base::real, Base::tally_, Base::pass_, Base::scratch_;

 public:
  using PageBuffer = tilewright::PageBuffer;

  /// A new tile with a × b, summed in f32.
  ///
  /// Each operand is a Tile or a View, perhaps `transposed`. `a` may also be Staged, and `b` may be
  /// `transposed` weights of any format.
  template <class A, class B>
  Tile matmul(const A& a, const B& b) {
    static_assert(detail::is_operand<A> || std::same_as<A, Staged>,
                  "matmul's a must be a Tile or a View, perhaps transposed, or Staged. Evaluate an "
                  "expression first.");
    const auto right = right_of(b);
    const Index lead = Gemm::columns_before(right.weights_, right.columns_);
    const Tile sums = this->tile(a.height(), lead + b.width()).columns({lead, b.width()});
    multiply(sums, a, right, detail::is_weights<B>, false);
    return sums;
  }

  /// A product of two tiles is not planned, as both are in cache.
  Tile matmul(const Tile& a, const Tile& b) {
    const Tile sums = this->tile(a.height(), b.width());
    update(sums, a, b, false);
    return sums;
  }

  /// A new tile with a × b, where `b` is paged rows that have been fetched.
  Tile matmul(const Tile& a, const PageBuffer::Part& b) {
    const Tile sums = this->tile(a.height(), round_up(b.width(), tile::panel_width));
    update(b.buffer.is_transposed() ? sums : sums.columns({0, b.width()}), a, b, false);
    return sums.columns({0, b.width()});
  }

  /// Overwrites `sums` with a × b. They must not overlap an operand.
  void matmul_into(const Tile& sums, const auto& a, const auto& b) { update(sums, a, b, false); }

  /// Adds a × b to `sums`. They must not overlap an operand.
  void matmul_add(const Tile& sums, const auto& a, const auto& b) { update(sums, a, b, true); }

  /// Copies rows that will be the left operand of several products, so that they are converted,
  /// and quantised for quantised weights, only once. It invalidates any rows staged before.
  template <class T>
  Staged stage(const View<T>& from, const StageOptions& options = {}) {
    const Index rows = options.rows ? options.rows->size : from.height();
    if (options.rows) this->check_rows(*options.rows, from.height());
    const bool narrow = from.dtype() == DType::bf16 && options.weights == DType::bf16;
    staged_.release_to(0);
    const AnyOutput copy =
        this->take_matrix(staged_, rows, from.width(), narrow ? narrowest_operand_ : DType::f32);
    if (pass_ == Pass::plan || pass_ == Pass::size) {
      if (products_.a == "none") products_.a = name_of(from.dtype());
      if (options.prologue) require(options.prologue->check(copy, copy));
    }

    const StagingKey own_key{this->work_.batch, this->work_.row, tally_.stagings++, rows,
                             from.width()};
    const auto key = options.reusable ? std::optional(own_key) : std::nullopt;
    if (const auto last = std::exchange(staged_for_, key); !key || last != key) {
      prepared_ = {};
      const tile::detail::InputSpan source = Access::span(from);
      const auto fill = [&]<class Target>(Target) {
        for (Index row = 0; row < rows; ++row) {
          const tile::InputRow own = source.row(options.rows ? (*options.rows)[row] : row);
          if (options.prologue) {
            options.prologue->apply(this->isa_, own, {copy, {}, row});
          } else {
            tile::detail::copy_row<Target>(own, {copy, {}, row});
          }
        }
      };
      this->compute({rows, from.width()}, fill, detail::Phase::pack);
    }
    return {copy, ++stagings_};
  }

 private:
  friend class detail::Launcher<Parts>;
  friend class detail::LaunchChooser<Parts>;
  friend class detail::PlannedLaunch<Parts>;

  Worker(Pass pass, Isa isa, detail::LaunchProducts<Parts>& products)
      : Base(pass, isa, products.gemm.is_batch_invariant()), products_(products) {
    Parts::TargetList::dispatch(isa, [&]<class Target>(Target) {
      narrowest_operand_ = dtype_of<typename Target::template AtomFor<bf16, bf16>::Operand>;
    });
  }

  // `right_of` presents every right operand to the GEMM as a slice of [N, K] weights.

  template <class Kind>
  static const TransposedWeights<Kind>& right_of(const TransposedWeights<Kind>& b) {
    return b;
  }

  template <class B>
  auto right_of(const B& b) const {
    static_assert(detail::is_operand<B>,
                  "matmul's b must be a Tile or a View, perhaps transposed, or "
                  "tw::transposed(weights). Evaluate an expression first.");
    const auto matrix = matrix_of(b);
    require(matrix.has_value(), "b's rows are not evenly spaced in memory; load it first");
    require(detail::check_type("b", matrix->dtype(), detail::Kinds::floats));
    using T = typename std::remove_reference_t<decltype(*matrix)>::Value;
    return TransposedWeights<Array<T>>(matrix->transposed());
  }

  std::optional<Array<const f32>> matrix_of(const Tile& tile) const {
    this->require_live(tile);
    return elements(tile);
  }

  template <class T>
  static std::optional<Array<const T>> matrix_of(const View<T>& view) {
    const std::optional<AnyArray> matrix = Access::span(view).matrix();
    if constexpr (std::is_void_v<T>) {
      return matrix;
    } else {
      if (!matrix) return std::nullopt;
      return matrix->as<std::remove_const_t<T>>();
    }
  }

  template <class X>
  auto matrix_of(const Transposed<X>& turned) const {
    auto matrix = matrix_of(turned.original);
    if (matrix) matrix = matrix->transposed();
    return matrix;
  }

  // The GEMM takes a left operand of f32, or of bf16 if the weights are. Any other is loaded.

  static bool can_multiply(DType a, std::optional<DType> b) {
    return a == DType::f32 || (a == DType::bf16 && b == DType::bf16);
  }

  AnyArray left_of(const Tile& a, std::optional<DType> /*b*/) const { return *matrix_of(a); }

  template <class T>
  AnyArray left_of(const View<T>& a, std::optional<DType> b) {
    const std::optional<AnyArray> matrix = Access::span(a).matrix();
    return matrix && can_multiply(a.dtype(), b) ? *matrix : AnyArray(elements(this->load(a)));
  }

  AnyArray left_of(const Staged& a, std::optional<DType> b) {
    require(a.number_ == stagings_, "a was staged before other rows were, which replaced it");
    return can_multiply(a.copy_.dtype(), b) ? AnyArray(a.copy_) : left_of(View<void>(a.copy_), b);
  }

  template <class X>
  AnyArray left_of(const Transposed<X>& a, std::optional<DType> b) {
    return left_of(a.original, b).transposed();
  }

  void update(const Tile& sums, const Tile& a, const PageBuffer::Part& b, bool adds) {
    this->multiply_pages(sums, a, b, adds);
  }

  void update(const Tile& sums, const Tile& a, const Tile& b, bool adds) {
    require_depth(a, b);
    if (pass_ == Pass::plan || pass_ == Pass::size) name_operands("f32", "f32");
    this->multiply_tiles(sums, a, b, adds);
  }

  static void require_depth(const auto& a, const auto& b) {
    require(a.width() == b.height(), "matmul's a is ", a.height(), "x", a.width(), " and its b is ",
            b.height(), "x", b.width(), "; a's columns must be as many as b's rows");
  }

  void name_operands(std::string_view a, std::string_view b) {
    if (products_.a == "none") products_.a = a;
    if (products_.b == "none") products_.b = b;
  }

  template <class A, class B>
  void update(const Tile& sums, const A& a, const B& b, bool adds) {
    Base::require_shape("the tile of sums", sums, {a.height(), b.width()});
    const auto right = right_of(b);
    if (Gemm::columns_before(right.weights_, right.columns_) == 0)
      return multiply(sums, a, right, detail::is_weights<B>, adds);
    // Weights that begin within a panel would overwrite the columns before the sums.
    const Index used = scratch_.used();
    adds ? this->assign(sums, sums + matmul(a, b)) : this->assign(sums, matmul(a, b));
    scratch_.release_to(used);
  }

  /// Prices, plans or runs a product. If `is_layer`, `b` is assumed to come from memory and not
  /// from cache, as a layer's weights do within a model.
  template <class A, class Kind>
  void multiply(const Tile& sums, const A& a, const TransposedWeights<Kind>& b, bool is_layer,
                bool adds) {
    require_depth(a, b);
    if (sums.height() == 0 || sums.width() == 0) return;
    if (pass_ != Pass::run) count(a.height(), b);
    if (pass_ == Pass::price) return;

    const Index used = scratch_.used();
    const detail::Slice slice{.weights = b.weights_,
                              .columns = b.columns_,
                              .depth = b.depth_,
                              .a = left_of(a, b.dtype()),
                              .sums = elements(sums),
                              .adds = adds,
                              .far = is_layer};
    const bool is_staged = staged_.holds(slice.a.data()) && std::same_as<A, Staged>;
    if (pass_ != Pass::run) {
      require(products_.gemm.check_slice(slice));
      const Result<Index> needed = products_.gemm.template plan<Kind>(slice);
      require(needed.status());
      Index& bytes = is_staged ? products_.staged_bytes : products_.other_bytes;
      bytes = std::max(bytes, *needed);
      name_operands(name_of(slice.a.dtype()), b.weights_.format());
    } else {
      typename Gemm::Prepared none;
      require(products_.gemm.template run<Kind>(slice, team_,
                                                memory_ + (is_staged ? 0 : products_.staged_bytes),
                                                is_staged ? prepared_ : none),
              "a product was not planned; the body must do the same each time that it is called");
    }
    scratch_.release_to(used);
  }

  template <class Kind>
  void count(Index rows, const TransposedWeights<Kind>& b) {
    const double weights = real(b.height()) * real(b.width());
    const double cycles = detail::product_cycles(rows, weights, this->lanes_);
    tally_.cycles += cycles;
    tally_.product_cycles += cycles;
    tally_.products += 1;
    if (tally_.first_weights.empty()) tally_.first_weights = b.weights_.memory(b.columns_);
    tally_.operations += 2 * real(rows) * weights;
    const double bytes =
        std::same_as<Kind, Array<const f32>> ? 0 : weights * Gemm::bytes_per_weight(b.weights_);
    tally_.weight_bytes += bytes;
    // Only the first block of rows counts b's bytes, as the others may find it in cache.
    if (this->work_.row == 0) tally_.bytes += bytes;
  }

  detail::LaunchProducts<Parts>& products_;
  DType narrowest_operand_ = DType::f32;

  detail::Workers team_{};       ///< The workers that share each product; usually only this one.
  std::byte* memory_ = nullptr;  ///< The products' workspace.

  kernel::detail::Region staged_{2};
  Index stagings_ = 0;
  std::optional<StagingKey> staged_for_;
  typename Gemm::Prepared prepared_;
};

}  // namespace tilewright
