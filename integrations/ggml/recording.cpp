#include "recording.hpp"

#include <set>

#include "buffers.hpp"

namespace tilewright::ggml {
namespace {

/// Whether one thread computes the node in about the time that it takes to start a new launch.
bool is_small(Node node) {
  constexpr std::size_t most_bytes = 32 << 10;
  if (node->op == GGML_OP_GET_ROWS) return ggml_nbytes(node) <= most_bytes;
  if (node->op == GGML_OP_SET_ROWS) return ggml_nbytes(node->src[0]) <= most_bytes;
  const auto fits = [](Node own) { return own == nullptr || ggml_nbytes(own) <= most_bytes; };
  return fits(node) && std::ranges::all_of(node->src, fits);
}

/// Unpacks the weights that any step reads as plain memory.
Status unpack_plain_inputs(std::span<const Step> steps) {
  for (const Step& step : steps) {
    const std::vector<Node> inputs = step.inputs();
    for (const Node input : inputs) {
      if (std::ranges::count(inputs, input) > std::ranges::count(step.weights, input))
        TILEWRIGHT_TRY(unpack(input));
    }
  }
  return {};
}

void log_summary(std::span<const Step> steps, const GraphCounts& counts) {
  std::set<std::string_view> names;
  for (const Step& step : steps) {
    if (!step.record) names.insert(ggml_op_desc(step.result));
  }
  std::string left;
  for (const std::string_view name : names) left.append(" ").append(name);
  GGML_LOG_DEBUG("Tilewright: steps %zu, launches %td, left to ggml:%s\n", steps.size(),
                 counts.launches, left.empty() ? " none" : left.c_str());
}

}  // namespace

Result<std::unique_ptr<Recording>> Recording::record(const Nodes& nodes, Cpus& cpus) {
  std::unordered_map<Node, Handling> handling;
  while (true) {
    const std::vector<Step> steps = steps_of(nodes, handling);
    TILEWRIGHT_TRY(unpack_plain_inputs(steps));
    std::unique_ptr<Recording> recording(new Recording(cpus));
    Node refused = nullptr;
    const Status status =
        recording->graph_.record([&] { return recording->add_steps(steps, refused); });
    if (status.ok()) {
      if (const Result<GraphCounts> counts = recording->graph_.counts(); counts.ok())
        log_summary(steps, *counts);
      return recording;
    }
    if (refused == nullptr || status.code() == StatusCode::out_of_memory) return status;
    GGML_LOG_DEBUG("Tilewright: refused %s %s: %s\n", ggml_op_desc(refused), refused->name,
                   std::string(status.message()).c_str());
    Handling& own = handling[refused];
    own = own == Handling::fused ? Handling::alone : Handling::left_to_ggml;
  }
}

Status Recording::add_steps(std::span<const Step> steps, Node& refused) {
  while (!steps.empty()) {
    const Step& first = steps.front();
    std::size_t count = 1;
    if (!first.record) {
      while (count < steps.size() && !steps[count].record) ++count;
      add_left_to_ggml(steps.first(count));
    } else if (Status status = add_own(first); !status.ok()) {
      refused = first.result;
      return status;
    }
    steps = steps.subspan(count);
  }
  return {};
}

Status Recording::add_own(const Step& step) {
  // Weights in plain memory may change at any time, so they are packed again for each replay.
  const bool packs = std::ranges::any_of(step.weights, [](Node weights) {
    return !float_type(weights->type) && packed_matrices(weights).empty();
  });
  return packs ? recorder_.between_launches(step.arrays(), step.record) : step.record(recorder_);
}

void Recording::add_left_to_ggml(std::span<const Step> steps) {
  std::vector<Node> nodes;
  GraphArrays arrays;
  for (const Step& step : steps) {
    nodes.push_back(step.result);
    // Some of ggml's operators also write to their sources.
    for (const Node input : step.inputs()) arrays.write(memory_of(input));
    arrays.write(memory_of(step.result));
  }
  Cpu& cpu = std::ranges::all_of(nodes, is_small) && !cpu_binds_threads() ? cpus_.solo : cpus_.team;
  const auto compute = [&cpu, &own = graph_.make<CpuGraph>(nodes)] {
    cpu.compute(own);
    return Status();
  };
  if (&cpu == &cpus_.team) return graph_.add_call(std::move(arrays), compute);
  arrays.write(array(reinterpret_cast<u8*>(&cpu), {1}));  // So its tasks take turns.
  graph_.add_task(std::move(arrays), compute);
}

}  // namespace tilewright::ggml
