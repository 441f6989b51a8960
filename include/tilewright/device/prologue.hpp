#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/core/checks.hpp"
#include "tilewright/device/graph.hpp"
#include "tilewright/tile/normalize.hpp"

namespace tilewright {

/// A function that each row of A goes through as it is packed, once for all the blocks. It has
/// `check(a, out)`, and `apply<Target>(from, to)` for an InputRow and an OutputRow.
template <class P>
concept Prologue = requires(const P& prologue, const AnyArray& array, const tile::InputRow& from,
                            const tile::OutputRow& to) {
  { prologue.check(array, array) } -> std::same_as<Status>;
  prologue.template apply<arch::Portable>(from, to);
};

enum class NormKind : std::uint8_t {
  rms,    ///< x / √(mean(x²) + eps)
  layer,  ///< The same, of x - mean(x).
};

/// The prologue that normalises each row, multiplies it by `weight` and adds `bias`.
struct Norm {
  NormKind kind = NormKind::rms;
  std::optional<AnyArray> weight{};
  std::optional<AnyArray> bias{};
  f32 eps = kind == NormKind::rms ? 1e-6F : 1e-5F;
  bool zero_centred = false;  ///< Whether rows are multiplied by 1 + `weight`, as in Gemma.

  Status check(const AnyArray& x, const AnyArray& out) const {
    if (!(eps >= 0) || std::isinf(eps))
      return invalid_value("eps is ", std::to_string(eps), "; it must be finite and at least 0");
    if (weight) TILEWRIGHT_TRY(detail::check_vector("the norm's weight", *weight, x.columns()));
    if (bias) TILEWRIGHT_TRY(detail::check_vector("the norm's bias", *bias, x.columns()));
    return detail::check_output("out", out,
                                {{"the norm's weight", weight}, {"the norm's bias", bias}});
  }

  template <class Target>
  void apply(const tile::InputRow& from, const tile::OutputRow& to) const {
    const auto row = [](const std::optional<AnyArray>& vector) {
      return vector ? std::optional(tile::InputRow(*vector, {}, 0)) : std::nullopt;
    };
    tile::detail::normalize<Target>(from, to, kind == NormKind::layer, eps, row(weight), row(bias),
                                    zero_centred);
  }
};

namespace detail {

/// A borrowed prologue of any type, so that it adds no instantiation of a launch.
class AnyPrologue {
 public:
  template <Prologue P>
  AnyPrologue(const P& prologue) requires(!std::same_as<P, AnyPrologue>)
      : prologue_(&prologue),
        check_([](const void* self, const AnyArray& a, const AnyArray& out) {
          return static_cast<const P*>(self)->check(a, out);
        }),
        apply_(
            [](const void* self, Isa isa, const tile::InputRow& from, const tile::OutputRow& to) {
              on_target<AllTargets>(isa, [&]<class Target>(Target) {
                static_cast<const P*>(self)->template apply<Target>(from, to);
              });
            }) {
    if constexpr (std::same_as<P, Norm>) norm_ = &prologue;
  }

  /// Returns the prologue for a call in `graph`, and adds its arrays to the call's. The graph keeps
  /// a Norm. Any other prologue stays borrowed, and may read anything.
  AnyPrologue recorded(Graph& graph, GraphArrays& arrays) const {
    if (norm_ == nullptr) {
      arrays.add_unknown();
      return *this;
    }
    arrays.read(norm_->weight, norm_->bias);
    return graph.keep(*norm_);
  }

  /// Null if it is of another type.
  const Norm* norm() const { return norm_; }

  Status check(const AnyArray& a, const AnyArray& out) const { return check_(prologue_, a, out); }

  /// Also checks that the epilogue stores to nothing that a Norm reads.
  Status check(const AnyArray& a, const AnyArray& out, const auto& epilogue) const {
    Status status = check(a, out);
    epilogue.for_each_operand([&](const epilogue::Operand& own) {
      if (!status.ok() || !own.written || norm_ == nullptr) return;
      status =
          check_output(own.name, own.array,
                       {{"the norm's weight", norm_->weight}, {"the norm's bias", norm_->bias}});
    });
    return status;
  }

  void apply(Isa isa, const tile::InputRow& from, const tile::OutputRow& to) const {
    apply_(prologue_, isa, from, to);
  }

 private:
  const void* prologue_;
  const Norm* norm_ = nullptr;
  Status (*check_)(const void*, const AnyArray&, const AnyArray&);
  void (*apply_)(const void*, Isa, const tile::InputRow&, const tile::OutputRow&);
};

/// An A operand that may have a prologue.
template <class T>
struct Prologued {
  Array<const T> array;
  std::optional<AnyPrologue> prologue;

  template <Element U>
  Prologued<U> as() const {
    return {array.template as<U>(), prologue};
  }
};

/// Attaches the optional `norm` to `a` as its prologue, if there is one.
Prologued<void> with_norm(const AnyArray& a, const auto& norm) {
  return {a, norm ? std::optional(AnyPrologue(*norm)) : std::nullopt};
}

template <class Left>
std::optional<AnyPrologue> prologue_of(const Left& /*a*/) {
  return std::nullopt;
}

template <class T>
std::optional<AnyPrologue> prologue_of(const Prologued<T>& a) {
  return a.prologue;
}

template <class Left>
const Left& without_prologue(const Left& a) {
  return a;
}

template <class T>
const Array<const T>& without_prologue(const Prologued<T>& a) {
  return a.array;
}

}  // namespace detail

/// Wraps a Tensor or an Array of floats, as the A of a Gemm or the x of an Ffn, so that its rows
/// first go through `prologue`. The prologue must outlive the call.
template <class Left, Prologue P>
auto with_prologue(const Left& a, const P& prologue) {
  using T = std::remove_const_t<typename Left::Value>;
  static_assert(Element<T> || std::is_void_v<T>, "A prologue is for an A of f32, f16 or bf16.");
  return detail::Prologued<T>{a, detail::AnyPrologue(prologue)};
}

}  // namespace tilewright
