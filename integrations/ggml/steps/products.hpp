#pragma once

#include "../step.hpp"

namespace tilewright::ggml {

/// Whether the node multiplies floats by one matrix of weights, so that `ops::linear` serves.
bool is_linear(Node node);

/// Whether the node multiplies each row of floats by the weights of an expert.
bool is_expert_product(Node node);

/// How a product may round its activations. It is never coarser than in ggml's own CPU code.
struct Rounding {
  Context context;
  ActivationFormat activations;
};

Rounding rounding_of(Node product, const Recorder& recorder);

}  // namespace tilewright::ggml
