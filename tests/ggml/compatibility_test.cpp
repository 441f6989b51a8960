// Prints whether the plug-in's checks accept the ggml that this is linked to. It is compiled
// against headers that have been changed, as a plug-in for another version of ggml would be.

#include "../../integrations/ggml/compatibility.hpp"

#include <iostream>

int main() {
  const tilewright::Status status = tilewright::ggml::check_compatibility();
  std::cout << (status.ok() ? "accepted" : status.message()) << '\n';
}
