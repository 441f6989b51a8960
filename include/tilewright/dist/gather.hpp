#pragma once

#include <variant>

#include "tilewright/dist/compute_block.hpp"

namespace tilewright::dist {

/// The rows that a gather brings to this rank.
struct Arrivals {
  Index rows;                  ///< This is the extent of the first axis.
  Matrix<const Index> counts;  ///< This is [own groups, ranks], and is valid only in the callback.
};

/// The arrays that a gather writes.
struct Outputs {
  AnyOutput out;
  std::optional<AnyOutput> gathered{};  ///< If given, this receives the rows that were multiplied.
};

/// Where a gather writes its results. It is an array, an Outputs, or a function that returns
/// Outputs once the ranks have exchanged their sizes. The function is borrowed.
class Destination {
 public:
  template <std::convertible_to<AnyOutput> Out>
  Destination(const Out& out) : given_(Outputs{out}) {}
  Destination(const Outputs& outputs) : given_(outputs) {}

  template <std::invocable<const Arrivals&> Function>
  Destination(const Function& make) requires(!std::convertible_to<Function, AnyOutput>)
      : given_(Make(make)) {}

  Result<Outputs> operator()(const Arrivals& arrivals) const {
    const Outputs* const outputs = std::get_if<Outputs>(&given_);
    return outputs != nullptr ? *outputs : std::get<Make>(given_)(arrivals);
  }

 private:
  using Make = FunctionRef<Result<Outputs>(const Arrivals&)>;

  std::variant<Outputs, Make> given_;
};

namespace detail {

/// One call that sends rows from their homes to their sites, and passes them to a compute block. If
/// `compute` is null, the rows go straight to the output. It borrows its arguments.
template <class TargetList>
class Gather {
 public:
  Gather(Exchange& exchange, const AnyPattern& pattern, const AnyArray& x, ComputeBlock* compute)
      : exchange_(exchange), pattern_(pattern), x_(x), compute_(compute) {}

  Status run(const Destination& destination) {
    using tilewright::detail::Kinds;
    TILEWRIGHT_TRY(exchange_.prepare<TargetList>());
    const bool is_copy = compute_ == nullptr && exchange_.payload() == Payload::exact;
    TILEWRIGHT_TRY(tilewright::detail::check_array("x", x_, is_copy ? Kinds::any : Kinds::floats));
    TILEWRIGHT_TRY(check_has_rows("x", x_));
    const Shape shape{x_.layout()};
    exchange_.state(std::string(pattern_.name) +
                        (compute_ != nullptr ? "_" + std::string(compute_->name()) : ""),
                    "of " + shape.text_without_first() + " in " + std::string(name_of(x_.dtype())));
    const Result<Census> census = exchange_.take_census(
        pattern_, "x", shape.first(), compute_ != nullptr ? compute_->groups() : 1);
    TILEWRIGHT_TRY(census.status());

    const Traffic traffic = pattern_.traffic(*census, shape.unit());
    TILEWRIGHT_TRY(take_outputs(destination, *census, traffic.held(exchange_.rank())));
    const Result<Clusters> clusters = exchange_.plan_clusters(
        traffic, x_.columns(), x_.dtype(), compute_ != nullptr ? Work::multiply_rows : Work::copy);
    return clusters.ok() ? launch(*clusters) : clusters.status();
  }

 private:
  /// Asks `destination` for the outputs now that their size is known, and checks them.
  Status take_outputs(const Destination& destination, const Census& census, Index rows) {
    using namespace tilewright::detail;
    const Index groups = census.groups(exchange_.rank()).size;
    std::vector<Index> counts;
    for (Index group = 0; group < groups; ++group) {
      for (int home = 0; home < census.ranks(); ++home)
        counts.push_back(pattern_.rows(census, {home, exchange_.rank(), group}).size);
    }
    const Result<Outputs> given =
        destination({rows, row_major(counts.data(), groups, census.ranks())});
    TILEWRIGHT_TRY(given.status());
    out_ = given->out;
    gathered_ = compute_ != nullptr ? given->gathered : out_;

    const Shape shape{x_.layout()};
    if (gathered_) {
      const std::string_view name = compute_ != nullptr ? "gathered" : "out";
      TILEWRIGHT_TRY(
          check_shaped(name, *gathered_, shape.with(rows, x_.columns()).layout, Kinds::any));
      if (gathered_->dtype() != x_.dtype())
        return invalid_type(name, " is ", name_of(gathered_->dtype()), "; it must be ",
                            name_of(x_.dtype()), ", as x is");
      TILEWRIGHT_TRY(check_output(name, *gathered_, {{"x", x_}}));
    }
    if (compute_ == nullptr) return {};
    TILEWRIGHT_TRY(
        check_shaped("out", out_, shape.with(rows, out_.columns()).layout, Kinds::numbers));
    TILEWRIGHT_TRY(check_output("out", out_, {{"x", x_}, {"gathered", gathered_}}));
    TILEWRIGHT_TRY(compute_->prepare(x_, out_, exchange_.context()));
    return gathered_ ? compute_->check_untouched("gathered", *gathered_) : Status();
  }

  std::array<AnyOutput, 2> take_operands(ScratchAllocator& memory, Index rows) const {
    if (compute_ == nullptr) return {};
    return exchange_.take_receive_buffers(memory, rows, x_.columns(), compute_->operand());
  }

  /// Calls `use` with the cluster's product, whose strips are valid only during that call.
  template <class Use>
  auto with_product(const Cluster& cluster, const AnyArray& a, const Use& use) const {
    return use(ClusterProduct{
        a, true, strips_of(cluster, false), cluster.columns, {0, out_.columns()}, out_, true});
  }

  /// Plans every cluster's product to size the scratch memory, and then runs the pipeline.
  Status launch(const Clusters& clusters) {
    const int rank = exchange_.rank();
    const Index tallest = compute_ != nullptr ? tallest_at_site(clusters, rank) : 0;
    ScratchAllocator counted;
    const auto planned = take_operands(counted, tallest);
    Index scratch = 0;
    for (Index number = 0; compute_ != nullptr && number < clusters.count(); ++number) {
      const Result<Index> bytes =
          with_product(clusters.at_site(number, rank), planned[0],
                       [&](const ClusterProduct& product) { return compute_->plan(product); });
      TILEWRIGHT_TRY(bytes.status());
      scratch = std::max(scratch, *bytes);
    }

    const auto facts = [&] {
      return compute_ != nullptr ? compute_->facts() : facts_of_copy(out_);
    };
    return exchange_.launch(
        counted.bytes() + scratch, facts, [&](const Overlap& overlap, std::byte* workspace) {
          ScratchAllocator memory(workspace);
          const auto operands = take_operands(memory, tallest);
          const auto operand = [&](Index number) {
            return nth(operands, number / clusters.bands() % 2);
          };
          TransferEngine engine = exchange_.engine(0, x_.dtype());

          const MessageCopier<TargetList> copier{exchange_.isa()};
          const auto send = [&](Index number, const Workers& workers) {
            return engine.send(clusters.at_home(number, rank), workers, [&](const RunPart& part) {
              copier.fill(part.message, part.in(x_));
            });
          };
          const auto receive = [&](Index number, const Workers& workers) {
            const auto take = [&](const RunPart& part) {
              if (compute_ != nullptr)
                copier.copy_out(part.message, part.in_rows(operand(number), part.run.in_operand));
              if (gathered_) copier.copy_out(part.message, part.in(*gathered_));
            };
            return engine.receive(clusters.at_site(number, rank), workers,
                                  TransferEngine::Split::rows, Phase::receive, take);
          };
          const auto multiply = [&](Index number, const Workers& workers) {
            with_product(clusters.at_site(number, rank), operand(number),
                         [&](const ClusterProduct& product) {
                           compute_->run(product, workers, workspace + memory.bytes());
                         });
            return Status();
          };
          const ClusterStep step(multiply);
          return overlap.run(clusters.count(), compute_ != nullptr ? &step : nullptr,
                             std::array{CommStep{Exchange::lead(), send}, CommStep{1, receive}});
        });
  }

  Exchange& exchange_;
  const AnyPattern& pattern_;
  const AnyArray& x_;
  ComputeBlock* compute_;
  AnyOutput out_;
  std::optional<AnyOutput> gathered_;
};

}  // namespace detail
}  // namespace tilewright::dist
