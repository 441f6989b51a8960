#include "tilewright/ops/sample.hpp"

#include "row_work.hpp"
#include "tilewright/tile/vector_math.hpp"

namespace tilewright::ops {
namespace {

constexpr f32 no_logit = -std::numeric_limits<f32>::infinity();

struct TokenChance {
  f32 logit;
  f32 weight;
  Index token;

  /// The likelier comes first.
  friend bool operator<(const TokenChance& x, const TokenChance& y) {
    return std::pair(y.logit, x.token) < std::pair(x.logit, y.token);
  }
};

Status check_sampling(Index tokens, double uniform, const SampleOptions& options) {
  const auto within = [](std::string_view name, double value, bool holds, std::string_view rule) {
    return holds ? Status()
                 : invalid_value(name, " is ", std::to_string(value), "; it must be ", rule);
  };
  const auto& [temperature, top_k, top_p, min_p, is_last, context] = options;
  if (tokens == 0) return invalid_value("there are no logits; there must be at least one");
  if (top_k < 0) return invalid_value("top_k is ", top_k, "; it must be 0 or more");
  TILEWRIGHT_TRY(within("temperature", temperature, temperature >= 0 && std::isfinite(temperature),
                        "finite, and 0 or more"));
  TILEWRIGHT_TRY(within("top_p", top_p, top_p > 0 && top_p <= 1, "above 0, and at most 1"));
  TILEWRIGHT_TRY(within("min_p", min_p, min_p >= 0 && min_p <= 1, "from 0 to 1"));
  return within("uniform", uniform, uniform >= 0 && uniform < 1, "at least 0, and less than 1");
}

/// Samples from one row. No step sorts more than a sliver of the tokens.
template <class Target>
class Sampler {
  using V = typename Target::Vector;

 public:
  explicit Sampler(std::span<const f32> logits) : logits_(logits) {
    const auto row = row_major(logits.data(), 1, std::ssize(logits));
    Target::enter([&]() TILEWRIGHT_INLINE {
      V top = V::splat(no_logit);
      V nans = V::splat(0);
      tile::for_each_in_row<V>(0, {0, round_down(row.columns(), V::lanes)},
                               [&](const auto& lanes) TILEWRIGHT_INLINE {
                                 const V x = lanes.read(row);
                                 top = at_least(top, x);
                                 nans = nans | if_equal(x, x, V::splat(0), V::splat(1));
                               });
      best_ = sum_lanes(nans) > 0 ? std::nanf("") : max_lanes(top);
    });
    for (const f32 logit : logits.last(logits.size() % V::lanes))
      best_ = std::isnan(logit) ? logit : std::max(best_, logit);
  }

  bool is_finite() const { return std::isfinite(best_); }
  Index greedy() const { return std::ranges::find(logits_, best_) - logits_.begin(); }

  /// `room` has a place for each token.
  Index sample(double uniform, const SampleOptions& options, std::span<TokenChance> room) {
    const double judged_at = options.temperature_last ? 1 : options.temperature;
    const bool has_top_k = options.top_k > 0 && options.top_k < std::ssize(logits_);
    list(room, has_top_k ? options.top_k : 0);
    if (options.top_p < 1 || options.min_p > 0) {
      const double total = weigh(judged_at);
      if (options.top_p < 1) keep_likeliest(options.top_p * total, judged_at);
      keep([&](const TokenChance& own) { return own.weight >= options.min_p; });
    }
    double left = uniform * weigh(options.temperature);
    for (const TokenChance& own : kept_) {
      if ((left -= own.weight) < 0) return own.token;
    }
    return greedy();  // Rounding has left the total a little short.
  }

 private:
  /// Lists the `most` likeliest tokens, or all if that is 0.
  void list(std::span<TokenChance> room, Index most) {
    const auto wanted = static_cast<std::size_t>(most);
    std::size_t count = 0;
    f32 bar = no_logit;
    const auto prune = [&] {
      if (wanted == 0 || count <= wanted) return;
      std::nth_element(room.begin(), room.begin() + most - 1,
                       room.begin() + std::ssize(room.first(count)));
      count = wanted;
      bar = room[wanted - 1].logit;
    };
    for (Index token = 0; const f32 logit : logits_) {
      if (logit > bar) {
        room[count++] = {logit, 0, token};
        if (count == 4 * wanted) prune();
      }
      ++token;
    }
    prune();
    kept_ = room.first(count);
  }

  /// Sets the weights, relative to the likeliest token's, and returns their sum.
  double weigh(double temperature) const {
    constexpr std::size_t piece = 256;
    const auto factor = static_cast<f32>(std::min(1 / temperature, 0x1p126));
    alignas(cache_line_bytes) std::array<f32, piece> buffer;
    double total = 0;
    for (std::size_t first = 0; first < kept_.size(); first += piece) {
      const auto own = kept_.subspan(first, std::min(piece, kept_.size() - first));
      for (std::size_t i = 0; i < own.size(); ++i) buffer[i] = own[i].logit - best_;
      const auto row = row_major(buffer.data(), 1, std::ssize(own));
      tile::generate<Target>(row, [row, factor](const auto& lanes) TILEWRIGHT_INLINE {
        return tile::exp(at_least(lanes.read(row) * factor, V::splat(-200)));
      });
      for (std::size_t i = 0; i < own.size(); ++i) total += own[i].weight = buffer[i];
    }
    return total;
  }

  /// Keeps the fewest likeliest tokens whose weights reach `wanted`. A histogram of the logits
  /// finds the bin in which they end, and only that bin is sorted.
  void keep_likeliest(double wanted, double temperature) {
    constexpr Index bins = 1024;
    const auto bins_per_logit = static_cast<f32>(std::min(32 / temperature, 0x1p126));
    const auto bin_of = [&](const TokenChance& own) {
      return static_cast<std::size_t>(
          std::min<f32>(bins - 1, (best_ - own.logit) * bins_per_logit));
    };
    std::array<double, bins> weights{};
    for (const TokenChance& own : kept_) weights[bin_of(own)] += own.weight;
    std::size_t last = 0;
    for (; last + 1 < bins && weights[last] < wanted; ++last) wanted -= weights[last];

    keep([&](const TokenChance& own) { return bin_of(own) <= last; });
    auto next = std::partition(kept_.begin(), kept_.end(),
                               [&](const TokenChance& own) { return bin_of(own) < last; });
    std::sort(next, kept_.end());
    for (; next != kept_.end() && wanted > 0; ++next) wanted -= next->weight;
    kept_ = {kept_.begin(), next};
  }

  /// It has no branch, as the outcomes are as good as random.
  void keep(const auto& is_kept) {
    std::size_t count = 0;
    for (const TokenChance own : kept_) {
      kept_[count] = own;
      count += is_kept(own) ? 1 : 0;
    }
    kept_ = kept_.first(count);
  }

  std::span<const f32> logits_;
  f32 best_ = no_logit;
  std::span<TokenChance> kept_;
};

}  // namespace

Status penalize(std::span<f32> logits, std::span<const Index> seen, const Penalties& penalties) {
  TILEWRIGHT_TRY(tilewright::detail::check_not_recording());
  if (!(penalties.repetition > 0) ||
      !std::isfinite(penalties.repetition + penalties.presence + penalties.frequency))
    return invalid_value("the penalties must be finite, and the repetition penalty above 0");
  TILEWRIGHT_TRY(detail::check_row_numbers("seen", seen, std::ssize(logits)));
  return tilewright::detail::with_table<Index>(std::ssize(seen), [&](std::span<Index> sorted) {
    std::ranges::copy(seen, sorted.begin());
    std::ranges::sort(sorted);
    for (auto first = sorted.begin(); first != sorted.end();) {
      const auto end = std::upper_bound(first, sorted.end(), *first);
      f32& logit = logits.data()[*first];
      logit = logit < 0 ? logit * penalties.repetition : logit / penalties.repetition;
      logit -= penalties.presence + penalties.frequency * static_cast<f32>(end - first);
      first = end;
    }
    return Status();
  });
}

Result<Index> sample(std::span<const f32> logits, double uniform, const SampleOptions& options) {
  TILEWRIGHT_TRY(tilewright::detail::check_not_recording());
  TILEWRIGHT_TRY(check_sampling(std::ssize(logits), uniform, options));
  const Result<Isa> isa = AllTargets::choose(options.context.isa);
  TILEWRIGHT_TRY(isa.status());
  Index token = 0;
  Status status;
  tilewright::detail::on_target<AllTargets>(*isa, [&]<class Target>(Target) {
    Sampler<Target> sampler(logits);
    if (!sampler.is_finite()) {
      status = invalid_value(
          "the logits are not finite; the weights are damaged, or every token is banned");
    } else if (options.temperature == 0) {
      token = sampler.greedy();
    } else {
      status = tilewright::detail::with_table<TokenChance>(std::ssize(logits), [&](auto room) {
        token = sampler.sample(uniform, options, room);
        return Status();
      });
    }
  });
  TILEWRIGHT_TRY(status);
  return token;
}

}  // namespace tilewright::ops
