// A product on the model of the Ascend AI Core.

#include <cstdio>

#include "tilewright/ops/aicore.hpp"

int main() {
  const auto run = tw::ops::aicore::simulate({.shape = {256, 256, 256}});
  std::puts(run.ok() ? "Simulated" : run.status().message().c_str());
  return run.ok() ? 0 : 1;
}
