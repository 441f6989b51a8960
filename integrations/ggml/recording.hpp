#pragma once

#include "cpu.hpp"
#include "step.hpp"

namespace tilewright::ggml {

/// A back end's two instances of ggml's CPU code.
struct Cpus {
  Cpu team{1};  ///< It has all the threads.
  Cpu solo{1};  ///< It computes small nodes on the calling worker, within a launch of the team.
};

/// One of ggml's graphs, recorded as a Graph. It borrows the nodes and the Cpus.
class Recording {
 public:
  static Result<std::unique_ptr<Recording>> record(const Nodes& nodes, Cpus& cpus);

  Status replay() { return graph_.replay(); }

 private:
  explicit Recording(Cpus& cpus)
      : cpus_(cpus), graph_({&cpus.team}), recorder_(cpus.team, &graph_) {}

  /// Sets `refused` to the result of a step that an operator refuses.
  Status add_steps(std::span<const Step> steps, Node& refused);
  Status add_own(const Step& step);
  void add_left_to_ggml(std::span<const Step> steps);

  Cpus& cpus_;
  Graph graph_;
  Recorder recorder_;
};

}  // namespace tilewright::ggml
