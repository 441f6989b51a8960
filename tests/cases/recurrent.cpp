#include "tilewright/ops/recurrent.hpp"

#include <atomic>
#include <mutex>

#include "cases/parts.hpp"

namespace tilewright::test {
namespace {

/// Its matrices have a row for each token. Its sequences lie end to end, and begin with states from
/// a pool. The Python tests check the states that they end with.
class RecurrentCase : public Case {
 protected:
  RecurrentCase(Draws& draws, const Context& setting, Index tokens, Index state_size)
      : Case(setting),
        starts_(index_list("cu_seqlens", draws.up_to(4) + 1)),
        state_indices_(index_list("state_indices", std::ssize(starts_) - 1)),
        pool_(draws.random(draws.up_to(3), state_size, draws.one_in(4) ? DType::bf16 : DType::f32)),
        state_out_(
            draws.matrix(most_callers * std::ssize(state_indices_), state_size, DType::f32)) {
    draw_ends(draws, std::span(starts_).subspan(1), tokens);
    starts_.back() = tokens;
    for (Index& number : state_indices_) number = draws.up_to(pool_.rows()) - 1;
  }

  /// Returns the tokens of a token's sequence up to that one, and the sequence's first state.
  std::pair<Range, Row> history_of(Index token) const {
    const Index sequence = std::ranges::upper_bound(starts_, token) - starts_.begin() - 1;
    const Index first = at(starts_, sequence);
    return {{first, token + 1 - first}, row_of(pool_, at(state_indices_, sequence))};
  }

  /// Calls `operate(state_out, options)`, with states of this shape.
  Status with_states(std::initializer_list<Index> shape, const Context& context,
                     const auto& operate) const {
    static std::atomic<Index> callers{0};
    thread_local const Index caller = callers++ % most_callers;
    const TestMatrix own = state_out_.slice(even_part(state_out_.rows(), most_callers, caller),
                                            {0, state_out_.columns()});
    return operate(shaped(own, {own.rows()}, shape),
                   ops::RecurrentOptions{shaped(pool_, {pool_.rows()}, shape), starts_,
                                         state_indices_, context});
  }

 private:
  /// Threads may make the call at once, so each has its own part of `state_out_`.
  static constexpr Index most_callers = 8;

  std::vector<Index>& starts_;
  std::vector<Index>& state_indices_;
  TestMatrix pool_;
  TestMatrix state_out_;
};

class ScanCase final : public RecurrentCase {
 public:
  ScanCase(Draws& draws, const Context& setting, bool corrects)
      : ScanCase(draws, setting, corrects,
                 {draws.size(draws.one_in(6) ? 70 : 9), draws.up_to(2), draws.up_to(3),
                  draws.size(20), draws.one_in(8) ? 48 : draws.size(20)}) {}

 private:
  struct Sizes {
    Index tokens, key_heads, group, key, value;

    Index heads() const { return key_heads * group; }
  };

  ScanCase(Draws& draws, const Context& setting, bool corrects, Sizes size)
      : RecurrentCase(draws, setting, size.tokens, size.heads() * size.key * size.value),
        corrects_(corrects),
        size_(size),
        v_(input(draws.random(size.tokens, size.heads() * size.value, draws.among(all_dtypes)),
                 Use::may_be_out)),
        q_(input(draws.random(size.tokens, size.key_heads * size.key, draws.among(all_dtypes)))),
        k_(input(draws.random(size.tokens, q_.columns(), q_.array().dtype()))),
        strength_(input(of_one_sign(draws.random(size.tokens, size.heads(), DType::f32), 1))),
        gate_(input(
            of_one_sign(draws.random(corrects ? size.tokens : 1, size.heads(), DType::f32), -1))) {
    gives(size.tokens, v_.columns(), v_.array().dtype());
  }

  static TestMatrix of_one_sign(TestMatrix x, double sign) {
    return x.fill([&](Index i, Index j) { return static_cast<f32>(sign * std::abs(x(i, j))); });
  }

  Status call(const TestMatrix& out, const Context& context) const override {
    const AnyOutput q = by_heads(q_, size_.key_heads);
    const AnyOutput k = by_heads(k_, size_.key_heads);
    const AnyOutput v = by_heads(v_, size_.heads());
    const auto operate = [&](const AnyOutput& state_out, const ops::RecurrentOptions& options) {
      const AnyOutput result = by_heads(out, size_.heads());
      if (corrects_)
        return ops::gated_delta_rule({q, k, v, gate_.array(), strength_.array(), 1, true}, result,
                                     state_out, options);
      return ops::ssd_scan({v, strength_.array(), as_vector(gate_), k, q, as_vector(gate_)}, result,
                           state_out, options);
    };
    return with_states(
        {size_.heads(), corrects_ ? size_.key : size_.value, corrects_ ? size_.value : size_.key},
        context, operate);
  }

  std::vector<double> vector_of(const TestMatrix& x, Index token, Index head) const {
    std::vector<double> own;
    double squares = 1e-6;
    for (Index i = 0; i < size_.key; ++i)
      squares += std::pow(own.emplace_back(x(token, head / size_.group * size_.key + i)), 2);
    for (double& element : own) element /= corrects_ ? std::sqrt(squares) : 1;
    return own;
  }

  Row reference(Index token) const override {
    // Rows are asked for in order, so each goes on from the state of the one before.
    const std::scoped_lock lock(mutex_);
    const auto [tokens, first] = history_of(token);
    if (tokens.size == 1 || token != next_token_)
      std::tie(states_, next_token_) = std::pair(first, tokens.begin);
    Row result;
    for (; next_token_ <= token; ++next_token_) {
      result.clear();
      for (Index head = 0; head < size_.heads(); ++head) step(next_token_, head, result);
    }
    return result;
  }

  void step(Index token, Index head, Row& result) const {
    const std::vector<double> q = vector_of(q_, token, head);
    const std::vector<double> k = vector_of(k_, token, head);
    const double strength = strength_(token, head);
    const double decay = std::exp(corrects_ ? gate_(token, head) : gate_(0, head) * strength);
    for (Index j = 0; j < size_.value; ++j) {
      const auto state = [&](Index i) -> double& {
        return nth(states_, head * size_.key * size_.value +
                                (corrects_ ? i * size_.value + j : j * size_.key + i))
            .value;
      };
      const double value = v_(token, head * size_.value + j);
      double written = value;
      for (Index i = 0; i < size_.key; ++i)
        written -= (state(i) *= decay) * (corrects_ ? nth(k, i) : 0);
      // Every input is at most 1, and an error fades as the state does.
      Expected read{corrects_ ? 0 : gate_(0, head) * value, 0x1p-19};
      for (Index i = 0; i < size_.key; ++i) {
        read.value += (state(i) += strength * written * nth(k, i)) * nth(q, i);
        read.tolerance += 0x1p-19 * (1 + std::abs(state(i))) * std::abs(nth(q, i));
      }
      result.push_back(read);
    }
  }

  bool corrects_;
  Sizes size_;
  const TestMatrix& v_;
  const TestMatrix& q_;
  const TestMatrix& k_;
  const TestMatrix& strength_;  ///< beta or dt.
  const TestMatrix& gate_;      ///< g, or both a and d.
  mutable std::mutex mutex_;
  mutable Row states_;
  mutable Index next_token_ = 0;
};

class ConvolutionCase final : public RecurrentCase {
 public:
  ConvolutionCase(Draws& draws, const Context& setting)
      : ConvolutionCase(draws, setting,
                        {draws.size(40), draws.size(draws.one_in(8) ? 600 : 40), draws.up_to(5),
                         draws.up_to(2) - 1}) {}

 private:
  struct Sizes {
    Index tokens, channels, taps, spare;

    Index earlier() const { return taps - 1 + spare; }
  };

  ConvolutionCase(Draws& draws, const Context& setting, Sizes size)
      : RecurrentCase(draws, setting, size.tokens, size.channels * size.earlier()),
        size_(size),
        x_(input(draws.random(size.tokens, size.channels, draws.among(all_dtypes)),
                 Use::may_be_out)),
        weight_(input(draws.random(size.channels, size.taps, draws.among(all_dtypes)))),
        bias_(input(draws.random(1, size.channels, draws.among(all_dtypes)))) {
    gives(size.tokens, size.channels, x_.array().dtype());
  }

  Status call(const TestMatrix& out, const Context& context) const override {
    return with_states({size_.channels, size_.earlier()}, context, [&](const auto&... rest) {
      return ops::causal_conv1d(
          {x_.array(), weight_.array(), as_vector(bias_), ops::Activation::relu}, out.array(),
          rest...);
    });
  }

  Row reference(Index token) const override {
    const auto [tokens, state] = history_of(token);
    Row sums = row_of(bias_, 0);
    for (Index channel = 0; channel < size_.channels; ++channel) {
      for (Index back = 0; back < size_.taps; ++back) {
        const double x =
            back < tokens.size
                ? x_(token - back, channel)
                : nth(state, (channel + 1) * size_.earlier() + tokens.size - 1 - back).value;
        nth(sums, channel) =
            nth(sums, channel) + Expected{x} * Expected{weight_(channel, size_.taps - 1 - back)};
      }
    }
    return rectified(sums);
  }

  Sizes size_;
  const TestMatrix& x_;
  const TestMatrix& weight_;
  const TestMatrix& bias_;
};

}  // namespace

std::vector<Operator> recurrent_cases() {
  return {{.name = "gated_delta_rule", .make = make<ScanCase, true>, .mixes_rows = true},
          {.name = "ssd_scan", .make = make<ScanCase, false>, .mixes_rows = true},
          {.name = "causal_conv1d", .make = make<ConvolutionCase>, .mixes_rows = true}};
}

}  // namespace tilewright::test
