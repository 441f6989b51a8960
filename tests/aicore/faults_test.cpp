// These tests plant faults in the programs of the fused operators, and expect the model to name
// them.

#include <regex>

#include "support/matrix.hpp"
#include "tilewright/ops/aicore_dist.hpp"

namespace tilewright::ops::aicore {
namespace {

namespace model = tilewright::aicore;

using model::Program;
using model::detail::Instruction;
using model::detail::instructions_of;

struct Operator {
  std::string_view name;
  std::function<Result<Run>(const Settings&)> simulate;
};

Operator operator_of(std::string_view name, const auto& problem) {
  return {name, [=](const Settings& settings) { return simulate(problem, settings); }};
}

std::vector<Operator> collectives() {
  std::vector<Operator> all;
  for (const std::string_view name : collective_names) {
    const bool has_experts = name == "moe" || name.find("grouped") != std::string_view::npos;
    all.push_back(operator_of(name, DistributedProblem{.collective = *parse_collective(name),
                                                       .shape = {512, 256, 256},
                                                       .ranks = 2,
                                                       .routing = {has_experts ? 2 : 1, 1}}));
  }
  return all;
}

std::vector<Operator> every_operator() {
  std::vector<Operator> all{
      operator_of("attention", AttentionProblem{1, 4, 256, 1024, 64, 2, 64, true}),
      operator_of("paged", AttentionProblem{1, 4, 1, 4096, 64, 2, 64, true, 128}),
      operator_of("ffn", FfnProblem{256, 256, 512}),
      operator_of("moe", FfnProblem{256, 256, 512, true, Routing{4, 2}}),
      operator_of("w8a16", Problem{.shape = {256, 512, 1024}, .weights = "int8"}),
      operator_of("w4a8", Problem{.shape = {256, 512, 1024},
                                  .weights = "int4",
                                  .activations = ActivationFormat::int8})};
  std::ranges::copy(collectives(), std::back_inserter(all));
  return all;
}

void for_each_vector_core(Program& program, const auto& edit) {
  for (Index cube = 0; cube < program.cube_cores(); ++cube) {
    for (const Index half : {0, 1}) edit(instructions_of(program.vector(cube, half)));
  }
}

class PlantedFaults : public ::testing::TestWithParam<std::string_view> {
 protected:
  /// The operator must have no fault before the edit, and one that matches `pattern` after it.
  static void expect_fault(const Operator& op, std::function<void(Program&)> edit,
                           const char* pattern) {
    Settings settings{.chip = GetParam(), .measures_hidden = false};
    settings.choice.workers = 2;
    EXPECT_OK(op.simulate(settings).status()) << op.name;
    settings.on_chip.edit = std::move(edit);
    const std::string message(op.simulate(settings).status().message());
    EXPECT_TRUE(std::regex_search(message, std::regex(pattern))) << op.name << ": " << message;
  }
};

INSTANTIATE_TEST_SUITE_P(Chips, PlantedFaults, ::testing::Values("atlas-a2", "ascend-950"));

TEST_P(PlantedFaults, AMissingWaitIsARace) {
  const auto edit = [](Program& program) {
    std::erase_if(instructions_of(program.cube(0)), [](const Instruction& one) {
      return one.waits() && one.pipe == model::Pipe::mte1;
    });
  };
  for (const Operator& op : every_operator())
    expect_fault(op, edit, "race in L[01].* of cube core 0");
}

TEST_P(PlantedFaults, AMissingSetIsAHang) {
  const auto edit = [](Program& program) {
    for_each_vector_core(program, [](std::vector<Instruction>& all) {
      std::erase_if(all, [](const Instruction& one) { return one.kind == Instruction::Kind::set; });
    });
  };
  for (const Operator& op : every_operator()) expect_fault(op, edit, "is set too few times");
}

TEST_P(PlantedFaults, AFlagThatIsSetTwiceOverflows) {
  const auto edit = [](Program& program) {
    std::vector<Instruction>& all = instructions_of(program.cube(0));
    const auto set = std::ranges::find_if(all, [](const Instruction& one) {
      return one.kind == Instruction::Kind::set && one.pipe == model::Pipe::mte1;
    });
    ASSERT_NE(set, all.end());
    all.insert(set, Instruction{*set});
  };
  for (const Operator& op : every_operator()) expect_fault(op, edit, "overflow: .* from MTE1 to");
}

TEST_P(PlantedFaults, AnotherBufferOverflowsL1) {
  const auto edit = [](Program& program) {
    // Alone, it would just fit.
    program.cube(0).allocate(model::Memory::l1, DType::f16, model::Format::zN, 512, 512);
  };
  for (const Operator& op : every_operator())
    expect_fault(op, edit, "the tiles overflow L1 of cube core 0");
}

TEST_P(PlantedFaults, ABarrierOfOneCardLeavesARaceBetweenCards) {
  const auto edit = [](Program& program) {
    for (Index cube = 0; cube < program.cube_cores(); ++cube) {
      for (const Index half : {0, 1}) {
        model::Core& core = program.vector(cube, half);
        std::vector<Instruction>& all = instructions_of(core);
        core.barrier(model::Scope::card);
        const Instruction of_one_card = all.back();
        all.pop_back();
        std::ranges::replace(all, Instruction::Kind::barrier, of_one_card, &Instruction::kind);
      }
    }
  };
  for (const Operator& op : collectives())
    expect_fault(op, edit, R"(race in .*core . of card (\d).*core . of card (?!\1))");
}

}  // namespace
}  // namespace tilewright::ops::aicore
