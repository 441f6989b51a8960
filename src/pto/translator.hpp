#pragma once

#include "vector_functions.hpp"

namespace tilewright::aicore::pto {

/// What all the shapes of one kernel must agree on before any is translated.
struct Conventions {
  Chip chip{};
  Pointers pointers{};

  /// A device has one set of ids for the flags between cores, whatever their pipes. These are the
  /// model's flags by whether the cube sets them, their pipes and their id. Each has its place as
  /// its id.
  std::vector<std::tuple<bool, Pipe, Pipe, int>> crossing_flags{};

  Functions functions{};

  void add(const Transcript& transcript);

  /// An A2 has a shared unit for flags between cores, which tells both vector cores at once.
  bool is_a2() const { return chip.l0c_to_ub == 0; }
};

/// Returns the Code of each core of a side.
std::vector<Code> translate(const Transcript& transcript, Side side, const Conventions& conventions,
                            const Pointers::Placed& placed, Vocabulary& vocabulary);

}  // namespace tilewright::aicore::pto
