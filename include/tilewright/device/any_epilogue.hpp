#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/epilogue/program_evaluation.hpp"

namespace tilewright::detail {

/// A borrowed epilogue of any type, so that it adds no instantiation of a launch.
template <class TargetList>
class AnyEpilogue {
 public:
  using Visitor = FunctionRef<void(const epilogue::Operand&)>;

  template <Epilogue E>
  explicit AnyEpilogue(const E& epilogue) requires(!std::same_as<E, AnyEpilogue>)
      : epilogue_(&epilogue),
        status_(epilogue.status()),
        products_(epilogue.products()),
        identity_(epilogue.is_identity()),
        visit_([](const void* self, Visitor visit) {
          static_cast<const E*>(self)->for_each_operand(visit);
        }),
        apply_([](const void* self, Isa isa, const epilogue::Tile& tile, const AnyOutput& out) {
          on_target<TargetList>(isa, [&]<class Target>(Target) {
            static_cast<const E*>(self)->template apply<Target>(tile, out);
          });
        }) {}

  const Status& status() const { return status_; }
  int products() const { return products_; }
  bool is_identity() const { return identity_; }
  void for_each_operand(const auto& visit) const { visit_(epilogue_, visit); }

  /// The epilogue bound to an instruction set. It can also be called with a tile and an output.
  struct OnTarget {
    const AnyEpilogue& erased;
    Isa isa;

    const Status& status() const { return erased.status(); }
    int products() const { return erased.products(); }
    bool is_identity() const { return erased.is_identity(); }
    void for_each_operand(const auto& visit) const { erased.for_each_operand(visit); }

    void operator()(const epilogue::Tile& tile, const AnyOutput& out) const {
      erased.apply_(erased.epilogue_, isa, tile, out);
    }

    template <class Target>
    void apply(const epilogue::Tile& tile, const AnyOutput& out) const {
      (*this)(tile, out);
    }
  };

  OnTarget on(Isa isa) const { return {*this, isa}; }

 private:
  const void* epilogue_;
  Status status_;
  int products_;
  bool identity_;
  void (*visit_)(const void*, Visitor);
  void (*apply_)(const void*, Isa, const epilogue::Tile&, const AnyOutput&);
};

}  // namespace tilewright::detail
