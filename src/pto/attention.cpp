// Emits ready attention.

#include "../aicore/resolve.hpp"
#include "device_check.hpp"
#include "examples.hpp"
#include "host_files.hpp"

namespace tilewright::ops::aicore {

/// Attention of which everything is decided but its lengths and its batch. It borrows nothing.
struct detail::FixedAttention {
  AttentionProblem problem;
  Settings settings;
  FusedChoice choice{};
  Run choices{};
  std::set<std::string> names{};  ///< The others borrow these.

  Index group() const { return problem.heads / problem.key_heads; }

  /// A kernel for decoding has buffers for only so many queries.
  std::optional<Index> most_queries() const {
    if (!is_decoding(problem.queries * group())) return std::nullopt;
    return std::max(problem.queries, tilewright::aicore::fractal_lines / group());
  }

  /// The shape of a kernel's Sizes is its queries, its keys and its key heads. The examples have
  /// few of those heads.
  tilewright::aicore::Sizes sizes(Index queries, Index keys, Index batch) const {
    return {{queries, keys, problem.key_heads}, batch, *choice.workers};
  }

  Status record(const tilewright::aicore::Recording& call) const {
    AttentionProblem own = problem;
    std::tie(own.queries, own.keys, own.key_heads) =
        std::tie(call.shape.m, call.shape.n, call.shape.k);
    own.heads = own.key_heads * group();
    own.batch = call.batches;
    Settings recorded = settings;
    recorded.choice.workers = call.cores;
    recorded.on_chip = *call.launch_options().on_chip;
    FusedChoice same = choice;
    return simulate(own, recorded, same).status();
  }

  std::vector<tilewright::aicore::Sizes> examples() const {
    constexpr Index count = 240;
    const auto [rows, depth] = *choice.tile;
    const std::optional<Index> few = most_queries();
    tilewright::aicore::pto::Draws draws;
    std::vector<tilewright::aicore::Sizes> all;
    for (Index i = 0; i < count; ++i) {
      const Index queries = !few         ? ceil_div(draws.extent(rows, i % 4 == 0 ? 5 : 2), group())
                            : i % 2 == 0 ? problem.queries
                                         : draws.up_to(*few);
      Index keys = draws.extent(depth, i % 4 == 1 ? 10 : 3);
      if (i % 8 == 4) {  // Causal queries may then see no key.
        keys = draws.up_to(queries);
      } else if (few && i % 8 >= 6) {  // A causal mask may then cover two tiles.
        keys = round_up(keys, depth) + draws.up_to(queries);
      } else if (problem.causal) {
        keys = i % 4 == 0 && !few ? queries : keys + queries - 1;
      }
      Index heads = draws.up_to(i % 4 < 2 ? 2 : 4);
      Index cores = draws.up_to(i % 3 == 0 ? 6 : 2);
      // In decoding, a core may merge many pieces of a block, or pieces of many blocks.
      if (few && i % 3 != 1)
        std::tie(heads, cores) = std::pair(heads + draws.up_to(4), draws.up_to(12));
      if (few && i % 16 == 9)
        std::tie(heads, cores) = std::pair(20 + draws.up_to(30), *choice.workers);
      all.push_back({{queries, keys, heads}, 1, cores});
    }
    return all;
  }

  HostFields host_fields() const {
    using tilewright::aicore::pto::joined;
    const auto& [batch, heads, queries, keys, size, key_heads, value_size, causal, block_size,
                 types] = problem;
    const std::optional<Index> few = most_queries();
    return {.type = "DeviceAttention",
            .problem = joined("tw::ops::aicore::AttentionProblem{", batch, ", ", heads, ", ",
                              queries, ", ", keys, ", ", size, ", ", key_heads, ", ", value_size,
                              ", ", source_of(causal), ", {}, {", source_of(types.dtype), ", ",
                              source_of(*types.out_dtype), "}}"),
            .sizes = {{"QUERIES", queries}, {"KEYS", keys}, {"BATCH", batch}},
            .arguments = "sizes[0], sizes[1], sizes[2]",
            .description =
                joined("It is ", causal ? "causal " : "", "attention for ", settings.chip,
                       ", with ", heads, " query heads and ", key_heads, " key heads of size ",
                       size, ".\nIt takes any batch, any number of keys, and ",
                       few ? joined("up to ", *few) : "any number of", " queries.",
                       "\nIts arrays are contiguous, and each is [batch, heads, tokens, size]. The "
                       "scores are divided by √",
                       size, causal ? ", and the last query is at the last key." : ".")};
  }
};

namespace {

/// Returns those of the settings that a fused operator uses, with copies of their names.
Settings kept_settings(const Settings& given, std::set<std::string>& names) {
  const auto keep = [&](std::string_view name) -> std::string_view {
    return *names.emplace(name).first;
  };
  const tilewright::aicore::Options& own = given.on_chip;
  return {keep(own.chip ? own.chip->name : given.chip),
          {.pipeline = keep(given.choice.pipeline),
           .schedule = keep(given.choice.schedule),
           .block = given.choice.block,
           .workers = given.choice.workers},
          {.l1_tile = own.l1_tile,
           .hf32 = own.hf32,
           .shuffle_k = own.shuffle_k,
           .across_blocks = own.across_blocks,
           .preload_stages = own.preload_stages}};
}

}  // namespace

Result<DeviceAttention> emit(const AttentionProblem& problem, const Settings& settings) {
  constexpr Index most_quick_tiles = 1 << 13;
  if (problem.block_size)
    return invalid_value(
        "paged attention cannot be emitted, as PTO cannot load pages into parts of a tile of L1");
  for (const auto& [name, size] : {std::pair{"batch", problem.batch},
                                   {"heads", problem.heads},
                                   {"q_len", problem.queries},
                                   {"kv_len", problem.keys},
                                   {"head_dim", problem.head_size},
                                   {"kv_heads", problem.key_heads},
                                   {"value_dim", problem.value_size}}) {
    if (size < 1) return invalid_value(name, " is ", size, "; for a device it must be at least 1");
  }
  FusedChoice choice;
  const Result<Run> run = detail::simulate(problem, settings, choice);
  TILEWRIGHT_TRY(run.status());

  const auto attention =
      std::make_shared<detail::FixedAttention>(detail::FixedAttention{problem, {}, choice, *run});
  attention->problem.types = {problem.types.dtype,
                              problem.types.out_dtype.value_or(problem.types.dtype)};
  attention->choices.report = {};
  attention->settings = kept_settings(settings, attention->names);
  attention->choice.schedule = attention->choices.choice.schedule =
      *attention->names.emplace(choice.schedule).first;
  attention->choices.choice.pipeline = attention->settings.choice.pipeline;
  const auto emit_with = [&](std::span<const tilewright::aicore::Sizes> examples) {
    return DeviceKernel::emit(
        "attention", examples, [attention](const auto& call) { return attention->record(call); },
        attention->settings.on_chip);
  };
  std::vector<tilewright::aicore::Sizes> examples = attention->examples();
  Result<DeviceKernel> kernel = emit_with(examples);
  const auto own = attention->sizes(problem.queries, problem.keys, problem.batch);
  const double tiles =
      tilewright::detail::real(problem.batch * problem.key_heads) *
      tilewright::detail::real(ceil_div(problem.queries * attention->group(), choice.tile->rows)) *
      tilewright::detail::real(ceil_div(problem.keys, choice.tile->depth));
  if (kernel.ok() && tiles <= most_quick_tiles && !kernel->tiling(own).ok()) {
    examples.push_back(own);
    kernel = emit_with(examples);
  }
  TILEWRIGHT_TRY(kernel.status());
  return DeviceAttention(attention, *kernel);
}

DeviceAttention::DeviceAttention(const std::shared_ptr<const detail::FixedAttention>& attention,
                                 const DeviceKernel& kernel)
    : DeviceOperator(kernel, attention->choices,
                     detail::host_files(kernel, attention->settings, attention->host_fields())),
      attention_(attention) {}

Result<DeviceLaunch> DeviceAttention::tiling(Index queries, Index keys, Index batch) const {
  if (std::min({queries, keys, batch}) < 1)
    return invalid_value("there are ", queries, " queries and ", keys, " keys in a batch of ",
                         batch, "; for a device, all must be at least 1");
  if (const std::optional<Index> most = attention_->most_queries(); most && queries > *most)
    return invalid_value("there are ", queries,
                         " queries; this kernel is for decoding, and takes up to ", *most);
  return kernel().tiling(attention_->sizes(queries, keys, batch));
}

Result<double> DeviceAttention::check(Index queries, Index keys, Index batch,
                                      Launcher launch) const {
  const AttentionProblem& problem = attention_->problem;
  const Result<DeviceLaunch> planned = tiling(queries, keys, batch);
  TILEWRIGHT_TRY(planned.status());
  return tilewright::detail::catching_refusal([&] {
    const DType dtype = problem.types.dtype;
    detail::DeviceCheck arrays;
    const auto add = [&](const char* name, DType type, Index heads, Index tokens, Index size,
                         f32 largest) {
      return arrays.add(name, type, ArrayLayout(std::array{batch, heads, tokens, size}), largest);
    };
    const AnyArray query = add("query", dtype, problem.heads, queries, problem.head_size, 2);
    const AnyArray key = add("key", dtype, problem.key_heads, keys, problem.head_size, 2);
    const AnyArray value = add("value", dtype, problem.key_heads, keys, problem.value_size, 1);
    const AnyOutput out =
        add("out", *problem.types.out_dtype, problem.heads, queries, problem.value_size, 1);
    const AttentionOptions options{.causal = problem.causal,
                                   .align = tilewright::attention::Align::bottom_right,
                                   .choice = attention_->choice};
    // The weights are rounded to the values' type, and a device's exp may round some the other way.
    return arrays.run(*planned, launch, detail::last_place(dtype), [&] {
      return attention(query, key, value, out, options, {}, attention_->settings).status();
    });
  });
}

}  // namespace tilewright::ops::aicore
