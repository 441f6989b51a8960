#pragma once

#include <any>
#include <deque>
#include <functional>

#include "tensors.hpp"
#include "tilewright/device/graph.hpp"
#include "tilewright/ops/matmul.hpp"

namespace tilewright::ggml {

/// What a step needs to call operators, and the memory that those calls borrow. With a graph the
/// calls are recorded, and without one they run at once.
class Recorder {
 public:
  /// Both are borrowed.
  Recorder(Executor& executor, Graph* graph) : executor_(executor), graph_(graph) {}

  Context context() const { return {&executor_}; }

  /// Returns a copy of `value` that lasts as long as the recorder.
  template <class T>
  T& keep(T value) {
    return std::any_cast<T&>(kept_.emplace_back(std::move(value)));
  }

  /// Returns a kept T that `matches`, or null. The layers of a model share their tables so.
  template <class T>
  T* find(const auto& matches) {
    for (std::any& value : kept_) {
      if (T* const own = std::any_cast<T>(&value); own != nullptr && matches(*own)) return own;
    }
    return nullptr;
  }

  /// Returns each matrix of some weights. Quantised ones that are not packed are packed now.
  Result<std::span<const ops::LinearWeights>> weights(Node tensor);

  /// Returns a matrix of i32 or i64 as Index values, which follow the tensor's in each replay.
  Result<Matrix<const Index>> indices(Node tensor);

  /// Runs `update` now, and before each replay. It must read nothing that the graph computes.
  void before_each_replay(const std::function<void()>& update);

  /// Has `call` run operators of its own choosing in each replay, between two launches.
  Status between_launches(GraphArrays arrays, const std::function<Status(Recorder&)>& call);

 private:
  Executor& executor_;
  Graph* graph_;
  std::deque<std::any> kept_;
};

}  // namespace tilewright::ggml
