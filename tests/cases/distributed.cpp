// Each case is rank 0 of two. The other is a thread, whose results are dropped.

#include "cases/experts.hpp"
#include "support/ranks.hpp"
#include "tilewright/ops/dist.hpp"

namespace tilewright::test {
namespace {

namespace dist = ops::dist;

/// Rank 0's status.
Status on_two_ranks(const Context& context,
                    const std::function<Status(comm::Team&, const Context&)>& call) {
  Status first;
  on_ranks(2, {.stage_bytes = 128 << 10}, [&](comm::Team& team) {
    SerialExecutor serial;
    Context own = context;
    if (team.rank() > 0) own.executor = &serial;
    const Status status = call(team, own);
    if (team.rank() == 0) first = status;
  });
  return first;
}

dist::Transfer draw_transfer(Draws& draws) {
  if (draws.one_in(3)) return {};
  return {.cluster = {{draws.up_to(9), 64}}, .comm_workers = draws.up_to(2) - 1};
}

enum class Collective : std::uint8_t { all_reduce, reduce_scatter, all_gather, all_to_all_v };

/// In the all-to-all, both send as many rows to each.
class CollectiveCase final : public Case {
 public:
  CollectiveCase(Draws& draws, const Context& setting, Collective kind)
      : Case(setting),
        kind_(kind),
        x_(input(draws.random(2 * draws.size(15), 77, draws.among(all_dtypes)),
                 kind == Collective::all_reduce ? Use::may_be_out : Use::apart)),
        other_(draws.random(x_.rows(), x_.columns(), x_.array().dtype())) {
    const Index rows = kind == Collective::reduce_scatter ? half() : x_.rows();
    gives(kind == Collective::all_gather ? 2 * rows : rows, x_.columns(), x_.array().dtype());
  }

 private:
  Index half() const { return x_.rows() / 2; }

  Status call(const TestMatrix& out, const Context& context) const override {
    const TestMatrix dropped(out.rows(), out.columns(), x_.array().dtype());
    return on_two_ranks(context, [&](comm::Team& team, const Context& own) {
      const AnyOutput& from = (team.rank() == 0 ? x_ : other_).array();
      const AnyOutput& to = (team.rank() == 0 ? out : dropped).array();
      if (kind_ == Collective::all_reduce) return dist::all_reduce(team, from, to, own);
      if (kind_ == Collective::reduce_scatter) return dist::reduce_scatter(team, from, to, own);
      if (kind_ == Collective::all_gather) return dist::all_gather(team, from, to, own);
      return dist::all_to_all_v(team, from, std::array{half(), half()}, to, own);
    });
  }

  Row reference(Index row) const override {
    if (kind_ <= Collective::reduce_scatter) return row_of(x_, row) + row_of(other_, row);
    const Index own = kind_ == Collective::all_gather ? x_.rows() : half();
    return row < own ? row_of(x_, row) : row_of(other_, row - own);
  }

  Collective kind_;
  const TestMatrix& x_;
  TestMatrix other_;
};

/// relu(Σ x wᵀ + bias), where the ranks have unequal parts of K.
class ReducingCase final : public LayerCase {
 public:
  ReducingCase(Draws& draws, const Context& setting, bool everywhere)
      : LayerCase(setting),
        everywhere_(everywhere),
        shape_{draws.size(30), draws.size(150), draws.size(70)},
        x_(input(draws.random(shape_.m, shape_.k, draws.among(all_dtypes)))),
        w_(layer(draws, shape_.n, shape_.k, draws.among(all_dtypes))),
        bias_(input(draws.random(1, shape_.n, DType::f32))),
        other_x_(draws.random(shape_.m, draws.size(40), x_.array().dtype())),
        other_values_(draws.random(shape_.n, other_x_.columns(), DType::bf16)),
        other_w_(draws, other_values_),
        transfer_(draw_transfer(draws)) {
    gives(rows_of(0), shape_.n, draws.among(all_dtypes));
  }

 private:
  Index rows_of(int rank) const {
    return everywhere_ ? shape_.m : even_part(shape_.m, 2, rank).size;
  }

  Status call(const TestMatrix& out, const Context& context) const override {
    const TestMatrix dropped(rows_of(1), shape_.n, out.array().dtype());
    return on_two_ranks(context, [&](comm::Team& team, const Context& own) {
      const bool first = team.rank() == 0;
      return (everywhere_ ? dist::matmul_all_reduce : dist::matmul_reduce_scatter)(
          team, (first ? x_ : other_x_).array(), (first ? w_ : other_w_).weights(),
          (first ? out : dropped).array(),
          {.bias = as_vector(bias_),
           .activation = ops::Activation::relu,
           .transfer = transfer_,
           .execution = {own}},
          {});
    });
  }

  Row reference(Index row) const override {
    return rectified(through(w_, row_of(x_, row)) + through(other_w_, row_of(other_x_, row)) +
                     row_of(bias_, 0));
  }

  bool everywhere_;
  GemmShape shape_;
  const TestMatrix& x_;
  const Layer& w_;
  const TestMatrix& bias_;
  TestMatrix other_x_;
  TestMatrix other_values_;
  Layer other_w_;
  dist::Transfer transfer_;
};

class GatheringCase final : public LayerCase {
 public:
  GatheringCase(Draws& draws, const Context& setting)
      : LayerCase(setting),
        shape_{draws.size(20), draws.size(50), draws.size(200)},
        x_(input(draws.random(shape_.m, shape_.k, draws.among(all_dtypes)))),
        w_(layer(draws, shape_.n, shape_.k, draws.among(all_dtypes))),
        other_x_(draws.random(draws.size(20), shape_.k, x_.array().dtype())),
        transfer_(draw_transfer(draws)) {
    gives(shape_.m + other_x_.rows(), shape_.n, draws.among(all_dtypes));
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    const TestMatrix dropped(out.rows(), shape_.n);
    return on_two_ranks(context, [&](comm::Team& team, const Context& own) {
      const bool first = team.rank() == 0;
      return dist::all_gather_matmul(team, (first ? x_ : other_x_).array(), w_.weights(),
                                     (first ? out : dropped).array(),
                                     {.transfer = transfer_, .execution = {own}});
    });
  }

  Row reference(Index row) const override {
    return through(w_, row < shape_.m ? row_of(x_, row) : row_of(other_x_, row - shape_.m));
  }

  GemmShape shape_;
  const TestMatrix& x_;
  const Layer& w_;
  TestMatrix other_x_;
  dist::Transfer transfer_;
};

/// Each rank has one expert, and both send the same rows.
class AllToAllCase final : public LayerCase {
 public:
  AllToAllCase(Draws& draws, const Context& setting)
      : LayerCase(setting),
        sent_{draws.size(15), draws.size(15)},
        x_(input(draws.random(sent_[0] + sent_[1], 70, draws.among(all_dtypes)))),
        w_(layer(draws, 45, 70, draws.among(all_dtypes))),
        counts_(index_list("counts", 2)),
        transfer_(draw_transfer(draws)) {
    std::ranges::copy(sent_, counts_.begin());
    gives(2 * sent_[0], 45, draws.among(all_dtypes));
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    const TestMatrix dropped(2 * sent_[1], 45);
    const std::vector expert{w_.weights()};
    return on_two_ranks(context, [&](comm::Team& team, const Context& own) {
      return dist::all_to_all_grouped_matmul(team, x_.array(), expert, counts_,
                                             (team.rank() == 0 ? out : dropped).array(),
                                             {.transfer = transfer_, .execution = {own}});
    });
  }

  Row reference(Index row) const override { return through(w_, row_of(x_, row % counts_[0])); }

  std::array<Index, 2> sent_;
  const TestMatrix& x_;
  const Layer& w_;
  std::vector<Index>& counts_;
  dist::Transfer transfer_;
};

/// The way back, with as many rows from each rank for each.
class ReturningCase final : public LayerCase {
 public:
  ReturningCase(Draws& draws, const Context& setting)
      : LayerCase(setting),
        each_(draws.size(15)),
        x_(input(draws.random(2 * each_, draws.size(70), draws.among(all_dtypes)))),
        w_(layer(draws, 75, x_.columns(), draws.among(all_dtypes))),
        transfer_(draw_transfer(draws)) {
    gives(2 * each_, 75, draws.among(all_dtypes));
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    const TestMatrix dropped(2 * each_, 75);
    const std::vector expert{w_.weights()};
    return on_two_ranks(context, [&](comm::Team& team, const Context& own) {
      return dist::grouped_matmul_all_to_all(team, x_.array(), expert, std::array{each_, each_},
                                             (team.rank() == 0 ? out : dropped).array(),
                                             {.transfer = transfer_, .execution = {own}});
    });
  }

  Row reference(Index row) const override { return through(w_, row_of(x_, row % each_)); }

  Index each_;
  const TestMatrix& x_;
  const Layer& w_;
  dist::Transfer transfer_;
};

/// Both ranks have the same tokens.
class ExpertParallelCase final : public ExpertCase {
 public:
  ExpertParallelCase(Draws& draws, const Context& setting)
      : ExpertCase(draws, setting, 2), transfer_(draw_transfer(draws)) {}

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    const TestMatrix dropped(x.rows(), size);
    return on_two_ranks(context, [&](comm::Team& team, const Context& own) {
      ops::FfnOptions chosen = options(own);
      if (team.rank() > 0) chosen.residual = std::nullopt;  // It may be rank 0's output.
      return dist::moe(team, x.array(), layers(even_part(experts(), 2, team.rank())), ids(),
                       weights.array(), (team.rank() == 0 ? out : dropped).array(), chosen,
                       transfer_);
    });
  }

  dist::Transfer transfer_;
};

}  // namespace

std::vector<Operator> distributed_cases() {
  std::vector<Operator> all{
      {"all_reduce", make<CollectiveCase, Collective::all_reduce>},
      {"reduce_scatter", make<CollectiveCase, Collective::reduce_scatter>},
      {"all_gather", make<CollectiveCase, Collective::all_gather>},
      {.name = "all_to_all_v",
       .make = make<CollectiveCase, Collective::all_to_all_v>,
       .mixes_rows = true},
      {.name = "grouped_matmul_all_to_all", .make = make<ReturningCase>, .mixes_rows = true},
      {"matmul_all_reduce", make<ReducingCase, true>},
      {"matmul_reduce_scatter", make<ReducingCase, false>},
      {"all_gather_matmul", make<GatheringCase>},
      {.name = "all_to_all_grouped_matmul", .make = make<AllToAllCase>, .mixes_rows = true},
      {"expert_parallel_moe", make<ExpertParallelCase>}};
  for (Operator& each : all) each.distributed = true;
  return all;
}

}  // namespace tilewright::test
