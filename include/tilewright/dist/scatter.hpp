#pragma once

#include "tilewright/device/any_epilogue.hpp"
#include "tilewright/device/prologue.hpp"
#include "tilewright/dist/compute_block.hpp"
#include "tilewright/dist/reducer.hpp"

namespace tilewright::dist {

/// A second output, which receives the norm of each row of the main output as soon as that row is
/// complete. It may be the same array as the main output.
struct Normalized {
  Norm norm;
  AnyOutput out;
};

namespace detail {

/// Says whether the rows that reach their home are stored, summed, or summed and given to every
/// rank.
enum class Combine : std::uint8_t { place, add, add_for_all };

template <class P>
inline constexpr Combine combine_of = std::derived_from<P, AllReduce>       ? Combine::add_for_all
                                      : std::derived_from<P, ReduceScatter> ? Combine::add
                                                                            : Combine::place;

/// One call that sends a compute block's results from their sites to their homes, and applies an
/// epilogue there. If `compute` is null, it sends x itself. It borrows its arguments.
template <class TargetList>
class Scatter {
 public:
  struct Arguments {
    AnyPattern pattern;
    Combine combine;
    AnyArray x;
    ComputeBlock* compute;
    AnyOutput out;
    tilewright::detail::AnyEpilogue<TargetList> epilogue;
    const std::optional<Normalized>& normalized;
  };

  Scatter(Exchange& exchange, const Arguments& arguments)
      : exchange_(exchange),
        given_(arguments),
        x_(arguments.x),
        out_(arguments.out),
        compute_(arguments.compute) {}

  Status run() {
    TILEWRIGHT_TRY(exchange_.prepare<TargetList>());
    TILEWRIGHT_TRY(check());
    const bool adds = given_.combine != Combine::place;
    const Shape product = Shape{x_.layout()}.with_columns(out_.columns());
    exchange_.state((compute_ != nullptr ? std::string(compute_->name()) + "_" : "") +
                        std::string(given_.pattern.name),
                    (compute_ != nullptr ? "for a product of " : "of ") +
                        (adds ? product.layout.shape_text() : product.text_without_first()) +
                        " in " + std::string(name_of(dtype())) + (adds ? describe_epilogue() : ""));
    if (compute_ != nullptr) {
      TILEWRIGHT_TRY(compute_->prepare(x_, {ScratchAllocator().take<f32>(0), product.layout},
                                       exchange_.context()));
      TILEWRIGHT_TRY(compute_->check_untouched("out", out_));
      if (given_.normalized)
        TILEWRIGHT_TRY(compute_->check_untouched("the norm's output", given_.normalized->out));
    }

    const Result<Census> census =
        adds ? even_census()
             : exchange_.take_census(given_.pattern, "out", Shape{out_.layout()}.first(),
                                     compute_->groups());
    TILEWRIGHT_TRY(census.status());
    const bool for_all = given_.combine == Combine::add_for_all;
    const Traffic traffic =
        given_.pattern.traffic(*census, for_all ? 1 : product.unit(), for_all && !passes_on());
    if (const Index rows = traffic.held(exchange_.rank()); !adds && rows != product.first())
      return invalid_value("x has ", product.first(), " rows; it must have the ", rows,
                           " that the ranks' counts give this one");

    const Result<Clusters> clusters = exchange_.plan_clusters(
        traffic, out_.columns(), dtype(), compute_ != nullptr ? Work::make_rows : Work::copy);
    return clusters.ok() ? launch(*clusters) : clusters.status();
  }

 private:
  /// Returns the type of the rows before the payload narrows them.
  DType dtype() const { return compute_ != nullptr ? DType::f32 : x_.dtype(); }
  WireFormat wire() const { return wire_for(exchange_.payload(), dtype()); }

  MessageCopier<TargetList> copier() const { return {exchange_.isa()}; }

  /// Describes the epilogue for the ranks to compare. Each rank finishes its own sums, so a bias
  /// that only one rank passed would be missing from the others' results.
  std::string describe_epilogue() const {
    int loaded = 0;
    given_.epilogue.for_each_operand(
        [&](const epilogue::Operand& operand) { loaded += operand.written ? 0 : 1; });
    return loaded > 0
               ? ", with " + std::to_string(loaded) + " array(s) such as a bias in its epilogue"
               : "";
  }

  Status check() const {
    using namespace tilewright::detail;
    const Combine combine = given_.combine;
    TILEWRIGHT_TRY(check_array("x", x_));
    TILEWRIGHT_TRY(check_array("out", out_, compute_ != nullptr ? Kinds::numbers : Kinds::floats));
    if (combine != Combine::add_for_all) TILEWRIGHT_TRY(check_has_rows("x", x_));
    if (combine != Combine::place && compute_ != nullptr && compute_->is_grouped())
      return invalid_value("w has groups; for a reduction it must be one matrix");

    const Shape shape{x_.layout()};
    const Index rows = combine == Combine::place ? Shape{out_.layout()}.first()
                       : combine == Combine::add
                           ? even_part(shape.first(), exchange_.ranks(), exchange_.rank()).size
                           : shape.first();
    TILEWRIGHT_TRY(check_shaped(
        "out", out_, shape.with(rows, (compute_ != nullptr ? AnyArray(out_) : x_).columns()).layout,
        Kinds::any));

    // An all-reduce may work in place, because a cluster of x is staged before its sums come back.
    TILEWRIGHT_TRY(check_output(
        "out", out_, {{"x", x_, compute_ == nullptr && combine == Combine::add_for_all}}));
    TILEWRIGHT_TRY(check_epilogue(given_.epilogue, out_, out_.layout(),
                                  std::array{epilogue::Operand{"x", x_}}));
    if (given_.epilogue.products() > 1)
      return invalid_value("the epilogue after the transfer reads 2 products; it must read 1");
    if (!given_.normalized) return {};

    const auto& [norm, normalized] = *given_.normalized;
    TILEWRIGHT_TRY(check_type("with a norm, out", out_.dtype(), Kinds::floats));
    TILEWRIGHT_TRY(check_shaped("the norm's output", normalized, out_.layout()));
    TILEWRIGHT_TRY(check_output("the norm's output", normalized, {{"x", x_}, {"out", out_, true}}));
    TILEWRIGHT_TRY(check_untouched(given_.epilogue, "the norm's output", normalized, true));
    TILEWRIGHT_TRY(norm.check(out_, out_));
    return norm.check(out_, normalized);
  }

  /// Returns whether an all-reduce computes each sum on one rank, which passes it on to the others.
  /// Otherwise every rank computes all the sums, which takes one step instead of two but moves more
  /// data beyond two ranks. The two methods round a narrowed payload differently, so for such a
  /// payload the choice does not depend on the size.
  bool passes_on() const {
    constexpr Index elements_worth_a_step = 8192;
    const Index rows = InputSpan::whole(x_).rows.size;
    return given_.combine == Combine::add_for_all && exchange_.ranks() > 2 &&
           (exchange_.payload() != Payload::exact ||
            (rows > 1 && rows * out_.columns() > elements_worth_a_step));
  }

  /// Builds a reduction's census without communicating, since all ranks have the same shape.
  Census even_census() const {
    const bool for_all = given_.combine == Combine::add_for_all;
    const Index rows = for_all ? InputSpan::whole(x_).rows.size : Shape{x_.layout()}.first();
    Census census;
    for (int rank = 0; rank < exchange_.ranks(); ++rank)
      census.add(for_all && !passes_on() ? rows : even_part(rows, exchange_.ranks(), rank).size, 1,
                 {});
    return census;
  }

  /// The scratch arrays around the compute block.
  struct Buffers {
    AnyOutput operand;  ///< This holds rows of x that must be gathered or converted.
    AnyOutput sums;     ///< This holds results until they are quantised.
  };

  Buffers take_buffers(ScratchAllocator& memory, Index rows, Index width) const {
    if (compute_ == nullptr) return {};
    return {take_rows(memory, rows, x_.columns(), compute_->operand()),
            take_rows(memory, rows, wire().scaled ? width : 0, DType::f32)};
  }

  /// Returns the strips' rows of x if they can be multiplied in place, without a copy.
  std::optional<AnyArray> operand_in_place(std::span<const Strip> strips) const {
    if (strips.empty() || x_.dtype() != compute_->operand()) return std::nullopt;
    const Range rows{strips.front().in_product, strips.back().rows.end()};
    if (strips.back().in_product + strips.back().rows.size != rows.end()) return std::nullopt;
    return InputSpan{x_, rows, {0, x_.columns()}}.matrix();
  }

  ClusterProduct product_of(const Cluster& cluster, std::span<const Strip> strips,
                            const Buffers& buffers, const AnyOutput& result) const {
    return {operand_in_place(strips).value_or(buffers.operand),
            cluster.columns.begin == 0,
            strips,
            {0, x_.columns()},
            cluster.columns,
            result,
            false};
  }

  /// Computes a cluster and sends it. If rows of x must be copied, the first band copies them for
  /// all.
  Status multiply(const Cluster& cluster, TransferEngine& engine, const Buffers& buffers,
                  const Workers& workers, std::byte* scratch) const {
    const std::vector<Strip> strips = strips_of(cluster, true);
    if (cluster.columns.begin == 0 && !operand_in_place(strips)) {
      for_each_row(
          cluster, workers, Phase::pack,
          [&]<class Target>(Target, Index in_tensor, Index in_operand) {
            tile::detail::copy_row<Target>({x_, in_tensor}, {buffers.operand, {}, in_operand});
          });
    }
    return copier().send_results(
        engine, cluster, workers, buffers.sums, [&](const AnyOutput& result) {
          compute_->run(product_of(cluster, strips, buffers, result), workers, scratch);
          return Status();
        });
  }

  /// Divides the cluster's distinct rows between the workers, and calls `function(target, row in
  /// the tensor, row in the operand)` for each.
  template <class Function>
  void for_each_row(const Cluster& cluster, const Workers& all, Phase phase,
                    const Function& function) const {
    const Workers workers =
        all.first(static_cast<int>(std::clamp<Index>(cluster.rows / 8, 1, all.count)));
    workers.run([&](int worker, Tracer tracer) {
      tracer.enter(phase);
      const Range share = even_part(cluster.rows, workers.count, worker);
      for (const Run& run : cluster.runs) {
        const Range own = cluster.is_repeated(run)
                              ? Range{}
                              : intersection(share, {run.in_operand, run.rows.size});
        for (Index row = own.begin; row < own.end(); ++row)
          on_target<TargetList>(exchange_.isa(), [&](auto target) {
            function(target, run.rows.begin + row - run.in_operand, row);
          });
      }
    });
  }

  /// Receives a cluster of the output, sums it over the ranks if `adds`, and applies the epilogue.
  /// After the last band the rows are complete, so it also applies the norm.
  Status finish(const Cluster& cluster, TransferEngine& engine, bool adds,
                const Workers& workers) const {
    const auto apply = given_.epilogue.on(exchange_.isa());
    const epilogue::detail::Apply erased(apply);
    const Reducer<TargetList> reducer(exchange_.isa(), out_,
                                      given_.epilogue.is_identity() ? nullptr : &erased);
    TILEWRIGHT_TRY(engine.receive(cluster, workers, TransferEngine::Split::distinct_rows,
                                  adds ? Phase::reduce : Phase::receive, [&](const RunPart& part) {
                                    reducer.finish(engine, part,
                                                   adds ? Range{0, exchange_.ranks()}
                                                        : Range{part.run.peer, 1});
                                  }));
    if (!given_.normalized || cluster.columns.end() < out_.columns()) return {};
    for_each_row(cluster, workers, Phase::epilogue,
                 [&]<class Target>(Target, Index row, Index /*in_operand*/) {
                   given_.normalized->norm.template apply<Target>({out_, row},
                                                                  {given_.normalized->out, row});
                 });
    return {};
  }

  /// Adds up a cluster at its home, and sends the sums to all ranks.
  Status pass_on(const Cluster& cluster, TransferEngine& terms, TransferEngine& sums,
                 const Workers& workers) const {
    const Result<MessageView> stage = sums.claim(cluster);
    TILEWRIGHT_TRY(stage.status());
    const Reducer<TargetList> reducer(exchange_.isa(), out_, nullptr);
    TILEWRIGHT_TRY(terms.receive(cluster, workers, TransferEngine::Split::distinct_rows,
                                 Phase::reduce, [&](const RunPart& part) {
                                   reducer.pass_on(
                                       terms, part, {0, exchange_.ranks()},
                                       stage->slice(part.own_rows, part.message.columns));
                                 }));
    return sums.publish(cluster, workers);
  }

  /// Plans every cluster's product to size the scratch memory, and then runs the pipeline.
  Status launch(const Clusters& clusters) {
    const int rank = exchange_.rank();
    const Index tallest = compute_ != nullptr ? tallest_at_site(clusters, rank) : 0;
    ScratchAllocator counted;
    const Buffers planned = take_buffers(counted, tallest, clusters.width());
    Index scratch = 0;
    for (Index number = 0; compute_ != nullptr && number < clusters.count(); ++number) {
      const Cluster cluster = clusters.at_site(number, rank);
      const MessageView stage{ScratchAllocator().take<std::byte>(0), wire(), cluster.columns.size,
                              cluster.rows};
      const Result<Index> bytes =
          compute_->plan(product_of(cluster, strips_of(cluster, true), planned,
                                    wire().scaled ? planned.sums : stage.values().array));
      TILEWRIGHT_TRY(bytes.status());
      scratch = std::max(scratch, *bytes);
    }

    const auto facts = [&] { return compute_ != nullptr ? compute_->facts() : facts_of_copy(x_); };
    return exchange_.launch(
        counted.bytes() + scratch, facts, [&](const Overlap& overlap, std::byte* workspace) {
          ScratchAllocator memory(workspace);
          const Buffers buffers = take_buffers(memory, tallest, clusters.width());
          TransferEngine terms = exchange_.engine(0, dtype());
          TransferEngine sums = exchange_.engine(1, dtype());

          const auto produce = [&](Index number, const Workers& workers) {
            const Cluster cluster = clusters.at_site(number, rank);
            if (compute_ != nullptr)
              return multiply(cluster, terms, buffers, workers, workspace + memory.bytes());
            return terms.send(cluster, workers, [&](const RunPart& part) {
              copier().fill(part.message, part.in(x_));
            });
          };
          const auto at_home = [&](Index number, const Workers& workers) {
            const Cluster cluster = clusters.at_home(number, rank);
            return passes_on() ? pass_on(cluster, terms, sums, workers)
                               : finish(cluster, terms, given_.combine != Combine::place, workers);
          };
          const auto at_all = [&](Index number, const Workers& workers) {
            return finish(clusters.at_site(number, rank), sums, false, workers);
          };
          const ClusterStep step(produce);
          const std::array comm_steps{CommStep{-exchange_.lag(), at_home},
                                      CommStep{-2 * exchange_.lag(), at_all}};
          return overlap.run(clusters.count(), &step,
                             std::span(comm_steps).first(passes_on() ? 2 : 1));
        });
  }

  Exchange& exchange_;
  const Arguments& given_;
  const AnyArray& x_;
  const AnyOutput& out_;
  ComputeBlock* compute_;
};

}  // namespace detail
}  // namespace tilewright::dist
