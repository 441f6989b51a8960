#include "exchange.hpp"

namespace tilewright::ops::aicore::detail {
namespace {

using model::Scope;
using model::Worker;
using model::detail::Group;
using model::detail::GroupedProducts;
using tilewright::detail::real;
using tilewright::dist::detail::Cluster;
using tilewright::dist::detail::Clusters;
using Piece = tilewright::dist::detail::Run;

/// A vector core moves rows in steps of this many columns, so that any width fits in UB.
constexpr Index moved_columns = 2048;

/// Returns the most rows that one home sends to one site.
Index longest_way(const Traffic& traffic) {
  Index longest = 0;
  for (int site = 0; site < traffic.ranks(); ++site) {
    for (int home = 0; home < traffic.ranks(); ++home) {
      Index rows = 0;
      for (Index group = 0; group < traffic.groups(site); ++group)
        rows += traffic[{home, site, group}].at_home.size;
      longest = std::max(longest, rows);
    }
  }
  return longest;
}

/// The rows of the largest stage that a cluster needs, at a home or at a site.
Index tallest(const Clusters& clusters, int ranks, Cluster (Clusters::*end)(Index, int) const) {
  Index rows = 0;
  for (Index number = 0; number < clusters.count(); number += clusters.bands()) {
    for (int rank = 0; rank < ranks; ++rank)
      rows = std::max(rows, (clusters.*end)(number, rank).rows);
  }
  return rows;
}

/// Adds a run to the groups of a cluster's product, joined to the last if their rows are.
void add_run(std::vector<Group>& groups, const Side& side, Index group, Range rows, Range results) {
  if (groups.empty() || groups.back().number != group || groups.back().rows.end() != rows.begin) {
    groups.push_back({{rows.begin, 0},
                      {},
                      &nth(side.weights, group),
                      side.second.empty() ? nullptr : &nth(side.second, group),
                      group});
  }
  Group& own = groups.back();
  own.rows.size += rows.size;
  if (own.results.empty() || own.results.back().end() != results.begin)
    own.results.push_back({results.begin, 0});
  own.results.back().size += results.size;
}

/// About how many operations the first site's products record.
double operations_of(const Traffic& traffic, const Side& side, Index n) {
  const double blocks =
      real(ceil_div(traffic.rows(0), 128) + traffic.groups(0)) * real(ceil_div(n, 256));
  return blocks * (side.second.empty() ? 1 : 2) *
         (3 + real(side.x.columns() * element_bytes(side.x.dtype())) / 36);
}

}  // namespace

Exchange::Stages::Stages(Kernel& kernel, const std::string& name, int ranks, Index count,
                         DType dtype, Index rows, Index columns)
    : count_(count), ranks_(ranks) {
  // Long rows begin at aligned addresses, where transfers have their full speed.
  const Index aligned = tilewright::aicore::detail::aligned_bytes / element_bytes(dtype);
  const Index pitch = columns > aligned ? round_up(columns, aligned) : columns;
  const ArrayLayout layout(std::array{rows, columns}, std::array<Index, 2>{pitch, 1});
  for (Index i = 0; i < count * ranks; ++i) {
    const std::string own = "stage " + std::to_string(i / ranks) + " of " + name;
    arrays_.push_back(
        kernel.arrays().allocate(own, dtype, rows, pitch, i % ranks).with_layout(layout));
  }
}

void Exchange::Stages::list(Index cluster, std::vector<AnyArray>& to) const {
  for (Index card = 0; card < ranks_; ++card) to.emplace_back(at(cluster, card));
}

Exchange::Exchange(Kernel& kernel, const Settings& settings, Halves halves, double budget)
    : kernel_(kernel),
      settings_(settings),
      halves_(halves),
      budget_(budget),
      chosen_(settings.communication),
      turns_(static_cast<std::size_t>(kernel.cards())) {
  kernel.never_sample();
  chosen_.cores = chosen_.cores.value_or(2 * kernel.cores());
  chosen_.swizzle = chosen_.swizzle.value_or(RuntimeSwizzle{});
  require(*chosen_.cores >= 1 && *chosen_.cores <= 2 * kernel.cores(), "comm_cores is ",
          *chosen_.cores, "; it must be from 1 to the ", 2 * kernel.cores(), " vector cores");
  require(chosen_.interval.value_or(1) >= 1 && chosen_.interval.value_or(1) <= 1 << 24,
          "interval is ", chosen_.interval.value_or(1), "; it must be from 1 to 2^24 rows");
  require_ok(chosen_.swizzle->check());
}

/// Without transfers there are no barriers, so no stage can be used again.
Index Exchange::stages(Index clusters) const {
  return communicates() ? 3 : std::max<Index>(clusters, 1);
}

Index Exchange::kept_clusters(Index clusters, double operations) {
  constexpr Index fewest = 6;
  if (operations <= budget_) return clusters;
  return std::min(clusters,
                  std::max(fewest, static_cast<Index>(real(clusters) * budget_ / operations)));
}

/// A pipeline is steady from its third barrier on.
void Exchange::note_repeat(Index first_barrier, Index kept, Index clusters) {
  if (kept == clusters) return;
  const Range steady{first_barrier + 2, communicates() ? kept - 3 : 0};
  repeats_.push_back({steady, real(clusters - kept) / real(communicates() ? steady.size : kept)});
}

void Exchange::extrapolate(Report& report) const {
  double more = 0;
  for (const auto& [barriers, times] : repeats_) {
    more += times *
            (communicates()
                 ? nth(report.barriers, barriers.end()) - nth(report.barriers, barriers.begin)
                 : (report.microseconds - report.start_microseconds) / real(std::ssize(repeats_)));
  }
  report.extrapolate(more);
}

/// A chunk is about 32 KiB, which a link takes three times as long to carry as to begin.
Index Exchange::chunk_rows(Index columns, DType dtype) const {
  return std::max<Index>(
      (32 << 10) / std::max<Index>(std::min(columns, moved_columns) * element_bytes(dtype), 1), 1);
}

void Exchange::deal(Index card, const std::vector<std::vector<Chunk>>& chunks,
                    FunctionRef<void(Worker&, int, const Chunk&)> move) {
  const Index ranks = std::ssize(chunks);
  const Index most = std::ssize(std::ranges::max(chunks, {}, &std::vector<Chunk>::size));
  for (Index task = 0; task < most * ranks; ++task) {
    const auto [number, later] = (*chosen_.swizzle)(task, most, ranks);
    const auto peer = static_cast<int>((card + 1 + later) % ranks);
    if (number >= std::ssize(nth(chunks, peer))) continue;
    const Chunk& chunk = nth(nth(chunks, peer), number);
    kernel_.on_vector_core(card, nth(turns_, card)++ % *chosen_.cores,
                           [&](Worker& worker) { move(worker, peer, chunk); });
  }
}

namespace {

/// Cuts rows that go from `from` on to `to` into chunks.
void add_chunks(auto& chunks, Index from, Range to, Index rows) {
  for (Index done = 0; done < to.size; done += rows)
    chunks.push_back({Range{from, to.size}.part(done, rows), to.part(done, rows)});
}

void move_rows(Worker& worker, const View<const void>& from, const View<void>& to) {
  for (const Range columns : worker.steps({0, from.width()}, moved_columns))
    worker.move(from.columns(columns), to.columns(columns));
}

}  // namespace

/// In turn t, each card stages cluster t + 1, fetches cluster t, and multiplies cluster t - 1.
class Exchange::Gather {
 public:
  Gather(Exchange& exchange, const Traffic& traffic, std::span<const Side> sides, bool has_own_rows)
      : exchange_(exchange),
        kernel_(exchange.kernel_),
        traffic_(traffic),
        sides_(sides),
        x_(sides[0].x),
        clusters_(traffic, x_.columns(), {interval(), std::max<Index>(x_.columns(), 1)}),
        kept_(exchange.kept_clusters(clusters_.count(),
                                     operations_of(traffic, sides[0], sides[0].out.columns()))),
        skips_own_(has_own_rows),
        sent_(kernel_, "the rows to send", traffic.ranks(), 2, x_.dtype(),
              tallest(clusters_, traffic.ranks(), &Clusters::at_home), x_.columns()),
        fetched_(kernel_, "the gathered rows", traffic.ranks(), exchange.stages(kept_), x_.dtype(),
                 tallest(clusters_, traffic.ranks(), &Clusters::at_site), x_.columns()) {}

  void record() {
    const Index first_barrier = kernel_.barriers() + 1;
    for (Index turn = -1; turn <= kept_; ++turn) {
      for (int card = 0; card < kernel_.cards() && exchange_.communicates(); ++card) {
        if (turn >= 0 && turn < kept_) fetch(turn, card);
        if (turn + 1 < kept_) stage(turn + 1, card);
      }
      if (turn < kept_ && exchange_.communicates()) {
        std::vector<AnyArray> ordered;
        for (const Index cluster : {turn, turn + 1}) {
          sent_.list(cluster, ordered);
          fetched_.list(cluster, ordered);
        }
        kernel_.barrier(Scope::team, ordered);
      }
      for (int card = 0; card < kernel_.cards() && exchange_.computes(); ++card) {
        if (turn > 0) multiply(turn - 1, card);
        if (turn < kept_ && turn >= 0 && skips_own_) multiply_own_rows(turn, card);
      }
    }
    exchange_.note_repeat(first_barrier, kept_, clusters_.count());
  }

 private:
  /// By default, whole blocks of rows in up to 16 clusters; or two clusters of fewer. Short
  /// messages make as few as four, since a barrier would take nearly as long as each.
  Index interval() const {
    constexpr Index message_bytes = 512 << 10;
    const Index rows = longest_way(traffic_);
    const Index row_bytes = std::max<Index>(x_.columns(), 1) * element_bytes(x_.dtype());
    const Index wanted = std::max(rows / 16, std::min(rows / 4, message_bytes / row_bytes));
    auto& chosen = exchange_.chosen_.interval;
    return *(chosen = chosen.value_or(rows >= 256 ? round_up(wanted, 128)
                                                  : round_up(rows / 2 + (rows < 2 ? 1 : 0), 16)));
  }

  std::vector<std::vector<Chunk>> no_chunks() const {
    return std::vector<std::vector<Chunk>>(sides_.size());
  }

  void stage(Index number, int card) {
    const Side& side = nth(sides_, card);
    const Cluster cluster = clusters_.at_home(number, card);
    auto chunks = no_chunks();
    for (const Piece& run : cluster.runs) {
      if (!cluster.is_repeated(run))
        add_chunks(nth(chunks, card), run.rows.begin, cluster.in_stage(run),
                   exchange_.chunk_rows(x_.columns(), x_.dtype()));
    }
    exchange_.deal(card, chunks, [&](Worker& worker, int /*peer*/, const Chunk& chunk) {
      const View<void> to = view(sent_.at(number, card)).rows(chunk.to);
      if (!side.chosen) return move_rows(worker, view(side.x).rows(chunk.from), to);
      model::detail::NormalizedRows(worker, view(side.x), IndexList(*side.chosen).part(chunk.from),
                                    side.norm)
          .store(to);
    });
  }

  /// Calls `function(run, its rows among the gathered ones)`.
  void for_each_fetched(Index number, int card, const auto& function) const {
    for (Index row = 0; const Piece& run : clusters_.at_site(number, card).runs) {
      if (run.peer != card || !skips_own_)
        function(run, Range{std::exchange(row, row + run.rows.size), run.rows.size});
    }
  }

  void fetch(Index number, int card) {
    auto chunks = no_chunks();
    std::vector<Index> messages;
    messages.reserve(static_cast<std::size_t>(traffic_.ranks()));
    for (int home = 0; home < traffic_.ranks(); ++home)
      messages.push_back(nth(clusters_.at_home(number, home).messages, card).begin);
    for_each_fetched(number, card, [&](const Piece& run, Range rows) {
      add_chunks(nth(chunks, run.peer), nth(messages, run.peer) + run.in_message, rows,
                 exchange_.chunk_rows(x_.columns(), x_.dtype()));
    });
    exchange_.deal(card, chunks, [&](Worker& worker, int peer, const Chunk& chunk) {
      move_rows(worker, view(AnyArray(sent_.at(number, peer))).rows(chunk.from),
                view(fetched_.at(number, card)).rows(chunk.to));
    });
  }

  void add_products(int card, const AnyArray& rows, std::span<const Group> groups) {
    const Side& side = nth(sides_, card);
    GroupedProducts products{kernel_,      {rows}, side.out,
                             side.at_site, card,   swizzle_of(exchange_.settings_)};
    products.width = products.block_width(traffic_.rows(card), side.out.columns());
    products.add(groups);
  }

  /// These need no transfer, so they are a turn ahead. If the stages can hold all other rows, they
  /// all come first, in fewer and taller blocks.
  void multiply_own_rows(Index number, int card) {
    const Index at_site = traffic_[{card, card, 0}].at_site;
    const bool is_at_once = clusters_.count() <= 3;
    std::vector<Group> groups;
    for (Index own = number; own < (!is_at_once ? number + 1 : number == 0 ? kept_ : 0); ++own) {
      for (const Piece& run : clusters_.at_site(own, card).runs) {
        if (run.peer == card)
          add_run(groups, nth(sides_, card), 0, {run.rows.begin - at_site, run.rows.size},
                  run.rows);
      }
    }
    add_products(card, nth(sides_, card).x, groups);
  }

  void multiply(Index number, int card) {
    std::vector<Group> groups;
    for_each_fetched(number, card, [&](const Piece& run, Range rows) {
      add_run(groups, nth(sides_, card), run.group, rows, run.rows);
    });
    add_products(card, fetched_.at(number, card), groups);
  }

  Exchange& exchange_;
  Kernel& kernel_;
  const Traffic& traffic_;
  std::span<const Side> sides_;
  const AnyArray& x_;  // The first rank's, for its type and width.
  Clusters clusters_;
  Index kept_;
  bool skips_own_;
  Stages sent_;
  Stages fetched_;
};

/// In turn t, each card multiplies cluster t into a stage. After the barrier its home fetches it.
/// For an all-reduce, the homes' sums are fetched by all a turn later.
class Exchange::Scatter {
 public:
  Scatter(Exchange& exchange, const Traffic& traffic, std::span<const Side> sides, DType wire,
          Arrival arrival)
      : exchange_(exchange),
        kernel_(exchange.kernel_),
        traffic_(traffic),
        sides_(sides),
        wire_(wire),
        arrival_(arrival),
        n_(sides[0].out.columns()),
        clusters_(traffic, n_, cluster_size()),
        kept_(exchange.kept_clusters(clusters_.count(), operations_of(traffic, sides[0], n_))),
        results_(kernel_, "the products", traffic.ranks(), exchange.stages(kept_), wire,
                 tallest(clusters_, traffic.ranks(), &Clusters::at_site), n_),
        sums_(kernel_, "the sums", traffic.ranks(), 2, wire,
              is_for_all() ? tallest(clusters_, traffic.ranks(), &Clusters::at_home) : 0, n_) {}

  void record() {
    const Index first_barrier = kernel_.barriers();
    for (Index turn = 0; turn < kept_ + (is_for_all() ? 1 : 0); ++turn) {
      for (int card = 0; card < kernel_.cards() && turn < kept_ && exchange_.computes(); ++card)
        multiply(turn, card);
      if (!exchange_.communicates()) continue;
      std::vector<AnyArray> ordered;
      for (const Index cluster : {turn - 1, turn}) {
        results_.list(cluster, ordered);
        if (is_for_all()) sums_.list(cluster, ordered);
      }
      kernel_.barrier(Scope::team, ordered);
      for (int card = 0; card < kernel_.cards(); ++card) {
        if (turn < kept_) arrival_ == Arrival::placed ? place(turn, card) : reduce(turn, card);
        if (turn > 0 && is_for_all()) spread(turn - 1, card);
      }
    }
    exchange_.note_repeat(first_barrier, kept_, clusters_.count());
  }

 private:
  bool is_for_all() const { return arrival_ == Arrival::summed_for_all; }

  /// By default, whole blocks of rows. If those make fewer than 16 clusters, bands of columns make
  /// more, as long as each gives every cube core a block.
  tilewright::dist::detail::ClusterSize cluster_size() const {
    const Index rows = std::max<Index>(longest_way(traffic_), 1);
    auto& chosen = exchange_.chosen_.interval;
    chosen = chosen.value_or(std::max(round_up(rows / 16, 128), Index{128}));
    const Index blocks = ceil_div(std::min(*chosen, rows) * traffic_.ranks(), 128);
    const Index least = 256 * ceil_div(kernel_.cores(), blocks);
    const Index bands = std::clamp<Index>(n_ / least, 1, ceil_div(16, ceil_div(rows, *chosen)));
    return {*chosen, std::max<Index>(round_up(ceil_div(n_, bands), 256), 1)};
  }

  void multiply(Index number, int card) {
    const Side& side = nth(sides_, card);
    const Cluster cluster = clusters_.at_site(number, card);
    std::vector<Group> groups;
    for (const Piece& run : cluster.runs)
      add_run(groups, side, run.group, run.rows, cluster.in_stage(run));
    GroupedProducts products{kernel_,      {side.x}, results_.at(number, card),
                             side.at_site, card,     swizzle_of(exchange_.settings_)};
    products.columns = cluster.columns;
    products.width = products.block_width(traffic_.rows(card), n_);
    products.add(groups);
  }

  /// Returns each site's chunks of a home's cluster.
  std::vector<std::vector<Chunk>> chunks_for(Index number, int home, Index parts) const {
    const Cluster cluster = clusters_.at_home(number, home);
    const Index rows = ceil_div(exchange_.chunk_rows(cluster.columns.size, wire_), parts);
    std::vector<std::vector<Chunk>> chunks(sides_.size());
    std::vector<Index> messages;
    messages.reserve(static_cast<std::size_t>(traffic_.ranks()));
    for (int site = 0; site < traffic_.ranks(); ++site)
      messages.push_back(nth(clusters_.at_site(number, site).messages, home).begin);
    for (const Piece& run : cluster.runs)
      add_chunks(nth(chunks, run.peer), nth(messages, run.peer) + run.in_message, run.rows, rows);
    return chunks;
  }

  /// Copies rows of a stage to the output, through the home's formula.
  void deliver(Worker& worker, Index number, int card, const AnyArray& stage,
               const Chunk& chunk) const {
    const Side& side = nth(sides_, card);
    for (const Range columns : worker.steps(columns_of(number), moved_columns)) {
      const auto from = view(stage).rows(chunk.from).columns(columns);
      const View<void> to = view(side.out).rows(chunk.to).columns(columns);
      if (side.at_home.is_identity()) {
        worker.move(from, to);
      } else {
        const Tile own = worker.load(from);
        worker.store_through(to, own, own, side.at_home);
      }
    }
  }

  Range columns_of(Index number) const {
    return Range{0, n_}.part(number % clusters_.bands() * clusters_.width(), clusters_.width());
  }

  void place(Index number, int card) {
    exchange_.deal(card, chunks_for(number, card, 1),
                   [&](Worker& worker, int site, const Chunk& chunk) {
                     deliver(worker, number, card, results_.at(number, site), chunk);
                   });
  }

  /// A task is one chunk of every site. It loads them in the swizzle's order, and adds them in the
  /// order of the ranks. The chunks are short, as all the ranks' are in UB at once.
  void reduce(Index number, int card) {
    const Side& side = nth(sides_, card);
    const int ranks = traffic_.ranks();
    const auto terms = chunks_for(number, card, ranks);
    const Index count = std::ssize(terms[0]);
    for (Index task = 0; task < count; ++task) {
      const Index first = card + 1 + (*exchange_.chosen_.swizzle)(task, count, ranks).column;
      const Range rows = nth(terms[0], task).to;
      const auto sum = [&](Worker& worker) {
        for (const Range columns : worker.steps(columns_of(number), moved_columns / 2)) {
          std::vector<std::optional<Tile>> loaded(sides_.size());
          for (Index site = first; site < first + ranks; ++site) {
            const Range from = nth(nth(terms, site % ranks), task).from;
            nth(loaded, site % ranks)
                .emplace(worker.load(
                    view(results_.at(number, site % ranks)).rows(from).columns(columns)));
          }
          const Tile total = *loaded[0];
          for (const auto& term : std::span(loaded).subspan(1)) worker.assign(total, total + *term);
          const Range in_stage{rows.begin - terms[0][0].to.begin, rows.size};
          is_for_all()
              ? worker.store(view(sums_.at(number, card)).rows(in_stage).columns(columns), total)
              : worker.store_through(view(side.out).rows(rows).columns(columns), total, total,
                                     side.at_home);
        }
      };
      kernel_.on_vector_core(card, nth(exchange_.turns_, card)++ % *exchange_.chosen_.cores, sum);
    }
  }

  /// A site's rows are those of the whole result.
  void spread(Index number, int card) {
    std::vector<std::vector<Chunk>> chunks(sides_.size());
    for (const Piece& run : clusters_.at_site(number, card).runs)
      add_chunks(nth(chunks, run.peer), 0, run.rows,
                 exchange_.chunk_rows(columns_of(number).size, wire_));
    exchange_.deal(card, chunks, [&](Worker& worker, int home, const Chunk& chunk) {
      deliver(worker, number, card, sums_.at(number, home), chunk);
    });
  }

  Exchange& exchange_;
  Kernel& kernel_;
  const Traffic& traffic_;
  std::span<const Side> sides_;
  DType wire_;
  Arrival arrival_;
  Index n_;
  Clusters clusters_;
  Index kept_;
  Stages results_;
  Stages sums_;
};

void Exchange::gather(const Traffic& traffic, std::span<const Side> sides, bool has_own_rows) {
  Gather(*this, traffic, sides, has_own_rows).record();
}

void Exchange::scatter(const Traffic& traffic, std::span<const Side> sides, DType wire,
                       Arrival arrival) {
  Scatter(*this, traffic, sides, wire, arrival).record();
}

}  // namespace tilewright::ops::aicore::detail
