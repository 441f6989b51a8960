#include "tilewright/ops/attention.hpp"

#include <numeric>

#include "cases/parts.hpp"

namespace tilewright::test {
namespace {

/// Its matrices have a row for each token, with the heads side by side.
class AttentionCase : public Case {
 protected:
  /// What one query may see.
  struct Keys {
    std::vector<Index> rows{};
    Index position = 0;
  };

  AttentionCase(Draws& draws, const Context& setting, Index queries, Index keys)
      : Case(setting),
        key_heads(draws.up_to(2)),
        heads(key_heads * draws.up_to(3)),
        size(draws.among(std::array{draws.up_to(40), draws.up_to(40), Index{64}, Index{80}})),
        value_size(draws.one_in(2) ? size : draws.up_to(40)),
        dtype(draws.among(all_dtypes)),
        query(input(draws.random(queries, heads * size, draws.one_in(4) ? DType::f32 : dtype))),
        key(input(draws.random(keys, key_heads * size, dtype))),
        value(input(draws.random(keys, key_heads * value_size, dtype))),
        sinks_(draws.one_in(3) ? &input(draws.random(1, heads, DType::f32)) : nullptr),
        options_{.scale = draws.one_in(2) ? 1 : 0.25F,
                 .causal = draws.one_in(2),
                 .align = draws.among(
                     std::array{attention::Align::top_left, attention::Align::bottom_right}),
                 .window = {draws.one_in(3) ? draws.up_to(30) - 1 : -1,
                            draws.one_in(4) ? draws.up_to(9) - 1 : -1},
                 .choice = draw_fused_choice(draws, setting, 16)},
        softcap_(draws.one_in(4) ? 3 : 0) {
    gives(queries, heads * value_size, draws.among(all_dtypes));
  }

  virtual Keys keys_of(Index row) const = 0;

  /// Whether the query at `row` keeps a key, which is numbered within its sequence.
  virtual bool keeps(Index /*row*/, Index /*number*/) const { return true; }

  AttentionOptions options(const Context& context) const {
    AttentionOptions own = options_;
    own.context = context;
    if (sinks_ != nullptr) own.sinks = as_vector(*sinks_);
    return own;
  }

  ops::ScoreOptions scores() const { return {.softcap = softcap_}; }

  /// For the query at `row`, of those in `queries`.
  Keys among(Range keys, Range queries, Index row) const {
    Keys all{std::vector<Index>(static_cast<std::size_t>(keys.size)), row - queries.begin};
    std::iota(all.rows.begin(), all.rows.end(), keys.begin);
    if (options_.align == attention::Align::bottom_right) all.position += keys.size - queries.size;
    return all;
  }

  /// Of the sequence that has a row, or past the last.
  static Index sequence_of(const std::vector<Index>& starts, Index row) {
    return std::ranges::upper_bound(starts, row) - starts.begin() - 1;
  }

  static Range range_of(const std::vector<Index>& starts, Index sequence) {
    return {at(starts, sequence), at(starts, sequence + 1) - at(starts, sequence)};
  }

  const Index key_heads;
  const Index heads;
  const Index size;
  const Index value_size;
  const DType dtype;
  const TestMatrix& query;
  const TestMatrix& key;
  const TestMatrix& value;

 private:
  Row reference(Index row) const override {
    const Keys keys = keys_of(row);
    Row result;
    for (Index head = 0; head < heads; ++head)
      std::ranges::copy(attend(row, head, keys), std::back_inserter(result));
    return result;
  }

  Row attend(Index row, Index head, const Keys& keys) const {
    const Index key_head = head / (heads / key_heads);
    std::vector<double> scores;
    std::vector<Row> values;
    for (const Index key_row : keys.rows) {
      double score = 0;
      for (Index i = 0; i < size; ++i)
        score += query(row, head * size + i) * key(key_row, key_head * size + i) * *options_.scale;
      if (softcap_ > 0) score = softcap_ * std::tanh(score / softcap_);
      const Index number = std::ssize(values);
      scores.push_back(sees(number - keys.position) && keeps(row, number) ? score : -HUGE_VAL);
      Row& own = values.emplace_back();
      for (Index i = 0; i < value_size; ++i)
        own.push_back({value(key_row, key_head * value_size + i)});
    }
    if (sinks_ != nullptr) scores.push_back((*sinks_)(0, head));
    const bool all_bf16 = dtype == DType::bf16 && query.array().dtype() == dtype;
    return weighted_mean(
        scores, values, value_size,
        narrowing(all_bf16) + 0x1p-23 * detail::real(size + std::ssize(values) + 8));
  }

  /// A key that far after the query.
  bool sees(Index distance) const {
    const auto [left, right] = options_.window;
    return (left < 0 || distance >= -left) && (right < 0 || distance <= right) &&
           (!options_.causal || distance <= 0);
  }

  const TestMatrix* sinks_;
  AttentionOptions options_;
  f32 softcap_;
};

/// What a dense case keeps of the keys.
enum class Kept : std::uint8_t { all, blocks, indices };

class DenseCase final : public AttentionCase {
 public:
  DenseCase(Draws& draws, const Context& setting, Kept kept)
      : DenseCase(draws, setting, {draws.size(2), draws.size(24), draws.size(60)}) {
    if (kept == Kept::blocks) {
      block_ = {draws.up_to(9), draws.up_to(20)};
      mask_.emplace(static_cast<std::size_t>(ceil_div(sizes_.queries, block_[0]) *
                                             ceil_div(sizes_.keys, block_[1])));
      for (u8& block : *mask_) block = draws.one_in(2) ? 1 : 0;
    }
    if (kept != Kept::indices) return;
    chosen_ = &index_list("key_indices", std::max<Index>(sizes_.queries, 1) * chosen_keys);
    for (Index& number : *chosen_) number = draws.up_to(sizes_.keys + 1) - 2;
  }

 private:
  struct Sizes {
    Index batch, queries, keys;
  };

  DenseCase(Draws& draws, const Context& setting, Sizes sizes)
      : AttentionCase(draws, setting, sizes.batch * sizes.queries, sizes.batch * sizes.keys),
        sizes_(sizes) {}

  Status call(const TestMatrix& out, const Context& context) const override {
    const auto batched = [&](const TestMatrix& x, Index tokens, Index count) {
      return detail::swap_heads(shaped(x, {sizes_.batch, tokens}, {count, x.columns() / count}));
    };
    AttentionOptions own = options(context);
    if (mask_ || chosen_ != nullptr) own.choice.tile.reset();
    if (mask_) {
      own.block_mask = {array(mask_->data(), {ceil_div(sizes_.queries, block_[0]),
                                              ceil_div(sizes_.keys, block_[1])}),
                        block_[0], block_[1]};
    }
    if (chosen_ != nullptr)
      own.key_indices = {chosen_->data(),
                         ArrayLayout(std::array{std::max<Index>(sizes_.queries, 1), chosen_keys})};
    return ops::attention(
        batched(query, sizes_.queries, heads), batched(key, sizes_.keys, key_heads),
        batched(value, sizes_.keys, key_heads), batched(out, sizes_.queries, heads), own, scores());
  }

  Keys keys_of(Index row) const override {
    const auto [batch, queries, keys] = sizes_;
    return among({row / queries * keys, keys}, {round_down(row, queries), queries}, row);
  }

  bool keeps(Index row, Index number) const override {
    const Index own = row % sizes_.queries;
    if (mask_)
      return nth(*mask_, own / block_[0] * ceil_div(sizes_.keys, block_[1]) + number / block_[1]) !=
             0;
    return chosen_ == nullptr || std::count(chosen_->begin() + own * chosen_keys,
                                            chosen_->begin() + (own + 1) * chosen_keys, number) > 0;
  }

  static constexpr Index chosen_keys = 25;

  Sizes sizes_;
  std::array<Index, 2> block_{};
  std::optional<std::vector<u8>> mask_;
  std::vector<Index>* chosen_ = nullptr;
};

class VarlenCase final : public AttentionCase {
 public:
  VarlenCase(Draws& draws, const Context& setting)
      : VarlenCase(draws, setting, {draws.size(4), draws.size(40), draws.size(100)}) {}

 private:
  struct Sizes {
    Index sequences, queries, keys;
  };

  VarlenCase(Draws& draws, const Context& setting, Sizes sizes)
      : AttentionCase(draws, setting, sizes.queries, sizes.keys),
        query_starts_(index_list("cu_seqlens_q", sizes.sequences + 1)),
        key_starts_(index_list("cu_seqlens_k", sizes.sequences + 1)) {
    draw_ends(draws, std::span(query_starts_).subspan(1), sizes.queries);
    draw_ends(draws, std::span(key_starts_).subspan(1), sizes.keys);
  }

  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::attention_varlen(by_heads(query, heads), by_heads(key, key_heads),
                                 by_heads(value, key_heads), {query_starts_, key_starts_},
                                 by_heads(out, heads), options(context), scores());
  }

  Keys keys_of(Index row) const override {
    if (row >= query_starts_.back()) return {};
    const Index sequence = sequence_of(query_starts_, row);
    return among(range_of(key_starts_, sequence), range_of(query_starts_, sequence), row);
  }

  std::vector<Index>& query_starts_;
  std::vector<Index>& key_starts_;
};

/// On the caller's arrays, or on a PagedKVCache that has a copy of them.
class PagedCase final : public AttentionCase {
 public:
  PagedCase(Draws& draws, const Context& setting)
      : PagedCase(draws, setting,
                  {draws.size(4), draws.size(longest / 2), draws.up_to(6),
                   draws.among(std::array<Index, 4>{1, 7, 16, 16})}) {}

 private:
  struct Sizes {
    Index sequences, queries, blocks, block_size;

    Index table_width() const { return ceil_div(longest, block_size); }
  };
  static constexpr Index longest = 48;

  PagedCase(Draws& draws, const Context& setting, Sizes sizes)
      : AttentionCase(draws, setting, sizes.queries, sizes.blocks * sizes.block_size),
        sizes_(sizes),
        table_(index_list("block_table", sizes.sequences * sizes.table_width())),
        lengths_(index_list("seq_lens", sizes.sequences)),
        starts_(index_list("query_start_loc", sizes.sequences + 1)) {
    for (Index& block : table_) block = draws.up_to(sizes.blocks) - 1;
    draw_ends(draws, std::span(starts_).subspan(1), sizes.queries);
    for (Index sequence = 0; Index & length : lengths_) {
      const Index queries = range_of(starts_, sequence++).size;
      length = draws.size(longest);
      if (length > 0) length = std::max(length, queries);
    }
    if (draws.one_in(2)) copy_into_a_cache();
  }

  void copy_into_a_cache() {
    cache_ = *ops::PagedKVCache::allocate(
        {sizes_.blocks, sizes_.block_size, key_heads, size, dtype, value_size});
    std::vector<Index> slots(static_cast<std::size_t>(key.rows()));
    std::iota(slots.begin(), slots.end(), 0);
    EXPECT_OK(cache_->write(by_heads(key, key_heads), by_heads(value, key_heads), slots));
    inputs[1].use = inputs[2].use = Use::unshared;
  }

  Status call(const TestMatrix& out, const Context& context) const override {
    const auto pool = [&](const TestMatrix& x) {
      return shaped(x, {sizes_.blocks, sizes_.block_size}, {key_heads, x.columns() / key_heads});
    };
    const ops::KVCache arrays{pool(key), pool(value)};
    return ops::paged_attention(
        by_heads(query, heads), cache_ ? *cache_ : arrays,
        {row_major(table_.data(), sizes_.sequences, sizes_.table_width()), lengths_, starts_},
        by_heads(out, heads), options(context), scores());
  }

  Keys keys_of(Index row) const override {
    if (row >= starts_.back()) return {};
    const Index sequence = sequence_of(starts_, row);
    Keys keys = among({0, at(lengths_, sequence)}, range_of(starts_, sequence), row);
    for (Index& slot : keys.rows) {
      slot = at(table_, sequence * sizes_.table_width() + slot / sizes_.block_size) *
                 sizes_.block_size +
             slot % sizes_.block_size;
    }
    return keys;
  }

  Sizes sizes_;
  std::vector<Index>& table_;
  std::vector<Index>& lengths_;
  std::vector<Index>& starts_;
  std::optional<ops::PagedKVCache> cache_;
};

class MergeCase final : public Case {
 public:
  MergeCase(Draws& draws, const Context& setting)
      : Case(setting),
        size_(draws.one_in(8) ? 4000 : draws.size(70)),
        first_(input(draws.random(size_ > 70 ? 17 : draws.size(20), size_, draws.among(all_dtypes)),
                     Use::may_be_out)),
        second_(input(draws.random(first_.rows(), size_, first_.array().dtype()), Use::may_be_out)),
        first_lse_(input(draws.random(1, first_.rows(), DType::f32))),
        second_lse_(input(draws.random(1, first_.rows(), DType::f32))) {
    gives(first_.rows(), size_, first_.array().dtype());
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    const std::array<ops::PartialAttention, 2> parts{
        {{first_.array(), as_vector(first_lse_)}, {second_.array(), as_vector(second_lse_)}}};
    return ops::merge_attention(parts, out.array(), std::nullopt, context);
  }

  Row reference(Index row) const override {
    return weighted_mean(std::array{first_lse_(0, row), second_lse_(0, row)},
                         {row_of(first_, row), row_of(second_, row)}, first_.columns(), 0x1p-21);
  }

  Index size_;
  const TestMatrix& first_;
  const TestMatrix& second_;
  const TestMatrix& first_lse_;
  const TestMatrix& second_lse_;
};

/// Tokens are written to an empty cache, and every slot's key and value are read back.
class CacheCase final : public Case {
 public:
  CacheCase(Draws& draws, const Context& setting)
      : Case(setting),
        shape_{draws.up_to(3), draws.among(std::array<Index, 2>{5, 16}), draws.up_to(3),
               draws.one_in(8) ? 512 : draws.up_to(40), draws.among(all_dtypes)},
        key_(
            input(draws.random(draws.size(40), shape_.num_kv_heads * shape_.head_dim, shape_.dtype),
                  Use::unshared)),
        value_(input(draws.random(key_.rows(), key_.columns(), shape_.dtype), Use::unshared)),
        slots_(index_list("slot_mapping", key_.rows())),
        every_slot_(static_cast<std::size_t>(shape_.num_blocks * shape_.block_size)) {
    for (Index& slot : slots_) slot = draws.up_to(std::ssize(every_slot_) + 1) - 2;
    std::iota(every_slot_.begin(), every_slot_.end(), 0);
    gives(std::ssize(every_slot_), 2 * key_.columns(), DType::f32);
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    const auto heads = [&](const TestMatrix& x) { return by_heads(x, shape_.num_kv_heads); };
    const Result<ops::PagedKVCache> cache = ops::PagedKVCache::allocate(shape_);
    TILEWRIGHT_TRY(cache.status());
    const Status status = cache->write(heads(key_), heads(value_), slots_, {}, context);
    if (status.ok())
      return cache->read(every_slot_, heads(half_of(out, 0)), heads(half_of(out, 1)));
    const auto* const bytes = static_cast<const u8*>(cache->keys.data());
    if (std::count(bytes, bytes + cache->bytes(), 0) == cache->bytes()) return Status(status);
    return invalid_value("a refused call wrote to the cache");
  }

  Row reference(Index slot) const override {
    const Index token = std::find(slots_.rbegin(), slots_.rend(), slot).base() - slots_.begin() - 1;
    if (token < 0) return Row(2 * static_cast<std::size_t>(key_.columns()));
    return joined(row_of(key_, token), row_of(value_, token));
  }

  ops::PagedKVCache::Shape shape_;
  const TestMatrix& key_;
  const TestMatrix& value_;
  std::vector<Index>& slots_;
  std::vector<Index> every_slot_;
};

}  // namespace

std::vector<Operator> attention_cases() {
  return {{"attention", make<DenseCase, Kept::all>},
          {"attention_on_blocks", make<DenseCase, Kept::blocks>},
          {"attention_on_indices", make<DenseCase, Kept::indices>},
          {"attention_varlen", make<VarlenCase>},
          {"paged_attention", make<PagedCase>},
          {"merge_attention", make<MergeCase>},
          {.name = "kv_cache", .make = make<CacheCase>, .mixes_rows = true}};
}

}  // namespace tilewright::test
