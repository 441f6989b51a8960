#pragma once

#include "call.hpp"
#include "choices.hpp"
#include "tilewright/ops/feed_forward.hpp"
#include "tilewright/ops/route.hpp"

// The arguments that the FFN, the MoE and the distributed operators share.

namespace tilewright::python {

/// The options that say what an FFN computes between its products.
inline ops::FfnOptions gate_options(Call& call, const nb::dict& given, int products) {
  const nb::object activation = given["activation"];
  const bool own = PyCallable_Check(activation.ptr()) != 0;
  return {own ? ops::Activation::none : activation_of(activation),
          own ? call.program(activation, products) : nullptr,
          call.optional_array(given["gate_bias"], "gate_bias"),
          call.optional_array(given["up_bias"], "up_bias"),
          call.optional_array(given["down_bias"], "down_bias")};
}

inline ops::FfnOptions ffn_options(Call& call, const nb::dict& given, int products) {
  ops::FfnOptions options = gate_options(call, given, products);
  options.residual = call.optional_array(given["residual"], "residual");
  options.norm = call.norm(given["norm"]);
  options.activations =
      unwrap(ops::parse_activation_format(string_argument(given["activations"], "activations")));
  options.choice = fused_choice(given["schedule"], given["tile"], given["workers"]);
  return options;
}

/// Makes the output for `input`. `down` is the layout of the down weights.
inline Output output_for(nb::handle x, const AnyArray& input, const ArrayLayout& down,
                         const nb::dict& given) {
  ArrayLayout shape = input.layout();
  shape.set(0, down.extent(1), 1);
  return {x, input.dtype(), contiguous_like(shape), given["out"], given["out_dtype"]};
}

inline ops::Scoring scoring_of(nb::handle given) {
  const std::string_view name = string_argument(given, "scoring");
  if (name == "softmax") return ops::Scoring::softmax;
  if (name == "sigmoid") return ops::Scoring::sigmoid;
  raise(invalid_value("scoring is '", name, "'; it must be softmax or sigmoid"));
}

inline ops::RouteOptions route_options(Call& call, const nb::dict& given) {
  return {scoring_of(given["scoring"]),
          flag_argument(given["renormalize"], "renormalize"),
          number_argument(given["scale"], "scale"),
          call.optional_array(given["bias"], "bias"),
          integer_argument(given["groups"], "groups"),
          optional_integer(given["top_groups"], "top_groups")};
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
