#pragma once

#include "call.hpp"
#include "tilewright/ops/dist.hpp"

// The bindings of the collectives and of the fused operators share these helpers.

namespace tilewright::python {

/// Holds a Team until it is closed. tilewright.dist lets only one thread use it at a time.
struct OpenTeam {
  std::optional<comm::Team> team;

  comm::Team& operator*() {
    check(tilewright::detail::check_not_recording());
    if (!team) raise(invalid_value("the team is closed"));
    return *team;
  }
};

/// Returns a contiguous layout like `like`, with other sizes for its first and last axes if given.
inline ArrayLayout resized(ArrayLayout like, std::optional<Index> first,
                           std::optional<Index> last = std::nullopt) {
  if (first && like.rank() > 0) like.set(like.rank() - 1, *first, 1);
  if (last && like.rank() > 0) like.set(0, *last, 1);
  return contiguous_like(like);
}

inline Index first_size(const AnyArray& array) {
  return array.layout().extent(std::max(array.layout().rank() - 1, 0));
}

/// Runs a gather whose outputs are allocated in the middle of the call, once the ranks have
/// exchanged their sizes.
class Arriving {
 public:
  /// Makes the outputs for the number of rows that arrive. It is called with the GIL held.
  using Make = FunctionRef<dist::Outputs(Index)>;

  void run(Make make, FunctionRef<Status(const dist::Destination&)> gather) {
    const auto destination = [&](const dist::Arrivals& arrivals) -> Result<dist::Outputs> {
      const Matrix<const Index>& counts = arrivals.counts;
      for (Index group = 0; group < counts.rows(); ++group) {
        for (Index rank = 0; rank < counts.columns(); ++rank)
          counts_.push_back(counts(group, rank));
      }
      return with_gil([&]() -> Result<dist::Outputs> {
        try {
          return make(arrivals.rows);
        } catch (nb::python_error& error) {
          const Status refusal = invalid_value(text_of(error.value()));
          error.restore();
          return refusal;
        }
      });
    };
    check(without_gil([&] { return gather(destination); }));
  }

  /// Returns how many rows came for each group from each rank, as a flat vector.
  nb::object counts() const { return new_indices(counts_); }

 private:
  std::vector<Index> counts_;
};

}  // namespace tilewright::python
