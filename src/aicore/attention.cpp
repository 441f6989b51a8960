// Attention on a chip. Its body and its list of blocks are the CPU's.

#include <numeric>

#include "kernels.hpp"
#include "resolve.hpp"
#include "tilewright/attention/program.hpp"

namespace tilewright::ops::aicore {
namespace {

namespace parts = tilewright::attention::detail;
using detail::require;
using tilewright::detail::AttentionArguments;

/// Changes and hides scores by the vector cores' operations.
class ChipScorer final : public parts::VariantScorer<tilewright::attention::Plain, arch::Portable> {
  static constexpr tilewright::attention::Plain plain{};
  static constexpr f32 hidden = -std::numeric_limits<f32>::infinity();

 public:
  /// If `by_sequence`, the mask's axis before the heads counts packed sequences.
  ChipScorer(const ScoreOptions& options, bool by_sequence)
      : VariantScorer(plain), options_(options), by_sequence_(by_sequence) {}

  using VariantScorer::adjust;

  bool hides_any(parts::QueryRows rows, Range keys) const override {
    return options_.softcap.value_or(0) != 0 || options_.alibi_slopes || options_.mask ||
           VariantScorer::hides_any(rows, keys);
  }

  void adjust(tilewright::aicore::Worker& worker, parts::QueryRows rows, Range keys,
              const Tile& scores) const {
    const auto per_row = [&](const auto& number_of) {
      std::vector<f32> numbers;
      for (const parts::QueryRow& row : rows) numbers.push_back(static_cast<f32>(number_of(row)));
      return worker.constants(std::move(numbers));
    };
    if (const f32 cap = options_.softcap.value_or(0); cap != 0)
      worker.assign(scores, tanh(scores * (1 / cap)) * cap);
    if (const auto& slopes = options_.alibi_slopes) {
      const Tile slope = per_row([&](const auto& row) {
        return slopes->first_at({{}, {row.query.sequence, 1}, {row.query.head, 1}});
      });
      const Tile position =
          per_row([&](const auto& row) { return row.query.position - keys.begin; });
      worker.assign(scores, scores - slope * abs(position - column_index));
    }
    if (options_.mask) apply_mask(worker, rows, keys, scores);
    if (std::ranges::any_of(rows, [&](const auto& row) { return row.keys.begin > keys.begin; })) {
      const Tile first = per_row([&](const auto& row) { return row.keys.begin - keys.begin; });
      worker.assign(scores, where(column_index < first, hidden, scores));
    }
    if (std::ranges::any_of(rows, [&](const auto& row) { return row.keys.end() < keys.end(); })) {
      const Tile end = per_row([&](const auto& row) { return row.keys.end() - keys.begin; });
      worker.assign(scores, where(column_index < end, scores, hidden));
    }
  }

 private:
  void apply_mask(tilewright::aicore::Worker& worker, parts::QueryRows rows, Range keys,
                  const Tile& scores) const {
    const AnyArray& mask = *options_.mask;
    std::vector<Index> chosen;
    for (const auto& [query, own] : rows) {
      const BatchIndex matrix = by_sequence_ ? BatchIndex{query.head, query.sequence} : query.batch;
      chosen.push_back(mask.layout().batch_number(matrix) * mask.rows() +
                       (mask.rows() > 1 ? query.index : 0));
    }
    const Tile terms =
        worker.gather(view(mask).columns(mask.columns() > 1 ? keys : Range{0, 1}), chosen);
    mask.dtype() == DType::u8 ? worker.assign(scores, where(terms, scores, hidden))
                              : worker.assign(scores, scores + terms);
  }

  const ScoreOptions& options_;
  bool by_sequence_;
};

/// Blocks of 128 queries fill the cube, and stay whole. They are halved if half the cores would be
/// idle. Those of decoding are bound by reading the keys, so they take longer tiles, and are split
/// along the keys between the cores. Scores that go straight to UB take shorter tiles, so that
/// several fit there.
FusedChoice choice_for(const parts::Call& call, const FusedChoice& given, const Settings& settings,
                       const detail::Kernel& kernel) {
  Index tallest = 0;
  Index blocks = 0;
  for (Index number = 0; number < std::ssize(call.sequences); ++number) {
    tallest = std::max(tallest, call.rows_of(number));
    blocks += ceil_div(call.rows_of(number), 128) * call.key_heads();
  }
  const bool is_decoding = detail::is_decoding(tallest);
  const Index prompt_keys = kernel.chip().l0c_to_ub > 0 ? 128 : 256;
  FusedChoice::Tile tile = given.tile.value_or(
      FusedChoice::Tile{2 * blocks <= kernel.cores() ? 64 : 128, is_decoding ? 512 : prompt_keys});
  if (const auto& block = settings.choice.block) tile = {block->m, block->n};
  const std::string_view schedule =
      settings.choice.schedule != "auto" ? settings.choice.schedule : given.schedule;
  return {schedule == "auto" && !is_decoding ? "data_parallel" : schedule, tile, kernel.cores()};
}

template <class Layout>
Result<Run> run_attention(const AttentionArguments& arguments, const Layout& layout,
                          const ScoreOptions& scores, const Settings& settings,
                          FusedChoice* settled = nullptr) {
  return detail::run_kernel(settings, 1, [&](detail::Kernel& kernel, Run& run) {
    detail::require_ok(arguments.check());
    require(arguments.options.plan == nullptr, "a plan is for a CPU; on a chip there must be none");
    const auto sequences = detail::value_of(layout.sequences(
        arguments.query.layout(), arguments.key.values.layout(), arguments.out.layout()));
    const parts::Call call = arguments.call(sequences);
    require(!call.selection, "block_mask and key_indices are not for a chip; give attn_mask");
    for (const auto& [name, array] : {std::pair{"query", call.queries},
                                      {"key", call.keys.values},
                                      {"value", call.values.values},
                                      {"out", call.out}})
      kernel.arrays().declare(name, array);

    const ChipScorer scorer(scores, Layout::tokens_first);
    AttentionOptions options = arguments.options;
    options.choice = choice_for(call, options.choice, settings, kernel);
    if (settled != nullptr) *settled = options.choice;
    const block::Machine machine = block::Machine::of<arch::Portable, f32, f32>(caches(), 1);
    parts::Recipe recipe = detail::value_of(parts::Planner(call, scorer, machine).recipe(options));
    recipe.blocking.strip_rows = recipe.blocking.rows;
    if (recipe.schedule.outline({}).shared_slots > 0) run.choice.schedule = "stream_k";
    kernel.launch(schedule::detail::AnySchedule(recipe.schedule), recipe.tiling,
                  [&](tilewright::aicore::Worker& worker, const Item& item) {
                    parts::Block<void, tilewright::aicore::Worker, ChipScorer>(
                        call, recipe.blocking, scorer, worker, item)
                        .run();
                  });
  });
}

}  // namespace

Result<Run> attention(const AnyArray& query, const AnyArray& key, const AnyArray& value,
                      const AnyOutput& out, const AttentionOptions& options,
                      const ScoreOptions& scores, const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    detail::check_as_on_cpu(
        [&] { return ops::attention(query, key, value, out, options, scores); });
    return run_attention({query, key, value, out, options, false}, tilewright::attention::Dense{},
                         scores, settings);
  });
}

Result<Run> paged_attention(const AnyArray& query, const KVCache& cache,
                            const tilewright::attention::Paged& sequences, const AnyOutput& out,
                            const AttentionOptions& options, const ScoreOptions& scores,
                            const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    detail::check_as_on_cpu(
        [&] { return ops::paged_attention(query, cache, sequences, out, options, scores); });
    return run_attention({query,
                          {cache.keys, cache.key_scales},
                          {cache.values, cache.value_scales},
                          out,
                          options,
                          true},
                         sequences, scores, settings);
  });
}

Result<Run> simulate(const AttentionProblem& problem, const Settings& settings) {
  FusedChoice open;
  return detail::simulate(problem, settings, open);
}

Result<Run> detail::simulate(const AttentionProblem& problem, const Settings& given,
                             FusedChoice& choice) {
  return tilewright::detail::catching_refusal([&] {
    const auto& [batch, heads, queries, keys, size, key_heads, value_size, causal, block_size,
                 types] = problem;
    detail::require_sizes({{"batch", batch},
                           {"heads", heads},
                           {"q_len", queries},
                           {"kv_len", keys},
                           {"head_dim", size},
                           {"kv_heads", key_heads},
                           {"value_dim", value_size}});
    detail::require_ok(
        tilewright::detail::check_type("dtype", types.dtype, tilewright::detail::Kinds::floats));
    require(types.weights.empty(), "attention has no weights");
    const Settings settings = detail::without_arithmetic(given);
    const AttentionOptions options{
        .causal = causal, .align = tilewright::attention::Align::bottom_right, .choice = choice};
    const DType dtype = types.dtype;
    const DType result = detail::result_type(types);
    detail::Placeholders arrays;
    if (!block_size) {
      return run_attention(
          {arrays.array("query", dtype, {batch, heads, queries, size}),
           arrays.array("key", dtype, {batch, key_heads, keys, size}),
           arrays.array("value", dtype, {batch, key_heads, keys, value_size}),
           arrays.array("out", result, {batch, heads, queries, value_size}), options, false},
          tilewright::attention::Dense{}, {}, settings, &choice);
    }
    require(*block_size >= 1 && *block_size <= 1 << 24, "block_size is ", *block_size,
            "; it must be from 1 to 2^24");
    const Index blocks = ceil_div(keys, *block_size);
    const AttentionArguments arguments{
        arrays.array("query", dtype, {batch * queries, heads, size}),
        arrays.array("key", dtype, {batch * blocks, *block_size, key_heads, size}),
        arrays.array("value", dtype, {batch * blocks, *block_size, key_heads, value_size}),
        arrays.array("out", result, {batch * queries, heads, value_size}),
        options,
        true};
    require(batch * blocks <= 1 << 24, "the cache has ", batch * blocks,
            " blocks; it must have at most 2^24");
    std::vector<Index> table(static_cast<std::size_t>(batch * blocks));
    std::iota(table.begin(), table.end(), 0);
    const std::vector<Index> lengths(static_cast<std::size_t>(batch), keys);
    std::vector<Index> starts;
    for (Index sequence = 0; sequence <= batch; ++sequence) starts.push_back(sequence * queries);
    return run_attention(
        arguments,
        tilewright::attention::Paged{row_major(table.data(), batch, blocks), lengths, starts}, {},
        settings, &choice);
  });
}

}  // namespace tilewright::ops::aicore
