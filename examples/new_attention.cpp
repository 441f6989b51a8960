// A prefix language model's attention: a prompt sees all of itself, and the rest is causal.

#include <cstdio>
#include <tilewright/device/attention.hpp>

struct PrefixLm {
  float prompt_length;

  auto mask(const auto& at) const { return (at.key < prompt_length) + (at.distance >= 0); }

  // A key that is d away has 1 / (1 + d) of its weight.
  auto score(const auto& scaled, const auto& at) const {
    return scaled - tw::log1p(tw::abs(at.distance));
  }
};

int main() {
  const float zeros[3] = {};
  const float values[3] = {0, 3, 11};
  float out[3];
  const auto column = [](auto* data) { return tw::row_major(data, 3, 1); };
  const tw::Attention<tw::f32>::with<PrefixLm> attention({}, {.prompt_length = 2});
  const tw::Status status =
      attention.run(column(zeros), column(zeros), column(values), column(out));
  if (!status.ok()) return std::puts(status.message().c_str());
  std::printf("out = [%.2f, %.2f, %.2f]\n", out[0], out[1], out[2]);
}
