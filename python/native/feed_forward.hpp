#pragma once

#include "call.hpp"
#include "choices.hpp"
#include "tilewright/ops/feed_forward.hpp"

// The arguments that the FFN, the MoE and the distributed operators share.

namespace tilewright::python {

inline ops::FfnOptions ffn_options(Call& call, const nb::dict& given, int products) {
  const nb::object activation = given["activation"];
  const bool own = PyCallable_Check(activation.ptr()) != 0;
  return {
      own ? ops::Activation::none : activation_of(activation),
      own ? call.program(activation, products) : nullptr,
      call.optional_array(given["gate_bias"], "gate_bias"),
      call.optional_array(given["up_bias"], "up_bias"),
      call.optional_array(given["down_bias"], "down_bias"),
      call.optional_array(given["residual"], "residual"),
      call.norm(given["norm"]),
      unwrap(ops::parse_activation_format(string_argument(given["activations"], "activations"))),
      {},
      fused_choice(given["schedule"], given["tile"], given["workers"])};
}

/// A tuple with weights for each expert, or one array.
class ExpertArgument {
 public:
  ExpertArgument(nb::handle given, const std::string& name) {
    if (!nb::isinstance<nb::tuple>(given)) {
      whole_ = keep(given, name);
      return;
    }
    for (const nb::handle own : given) {
      if (nb::isinstance<ops::Weights>(own)) {
        list_.emplace_back(nb::cast<const ops::Weights&>(own));
      } else {
        list_.emplace_back(keep(own, name + "[" + std::to_string(list_.size()) + "]"));
      }
    }
  }

  ops::ExpertWeights weights() const { return whole_ ? ops::ExpertWeights(*whole_) : list_; }

  /// Returns the number of rows of each expert's matrix, or nothing for an empty list.
  std::optional<Index> rows() const {
    if (whole_) return whole_->rows();
    return list_.empty() ? std::nullopt : std::optional(list_[0].layout().extent(1));
  }

 private:
  AnyArray keep(nb::handle object, std::string_view name) {
    return owners_.emplace_back(borrow(object, name)).view;
  }

  std::optional<AnyArray> whole_;
  std::vector<ops::LinearWeights> list_;
  std::vector<BorrowedArray> owners_;
};

struct MoeArguments {
  ExpertArgument gate_up;
  ExpertArgument down;
  std::optional<ExpertArgument> up;

  MoeArguments(nb::handle first, nb::handle last, nb::handle second)
      : gate_up(first, "gate_up"), down(last, "down") {
    if (!second.is_none()) up.emplace(second, "up");
  }

  ops::MoeWeights weights() const {
    return {gate_up.weights(), down.weights(), up ? std::optional(up->weights()) : std::nullopt};
  }
};

}  // namespace tilewright::python
