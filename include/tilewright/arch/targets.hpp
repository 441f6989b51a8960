#pragma once

#include <cstdlib>
#include <optional>

#include "tilewright/arch/portable/target.hpp"

#if defined(TILEWRIGHT_PORTABLE_ONLY)
#elif defined(__x86_64__)
#include "tilewright/arch/amx/target.hpp"
#include "tilewright/arch/avx2/target.hpp"
#include "tilewright/arch/avx2/vnni.hpp"
#include "tilewright/arch/avx512/target.hpp"
#elif defined(__aarch64__)
#include "tilewright/arch/neon/extensions.hpp"
#endif

namespace tilewright {

/// Targets to compile for, best first. One of them is chosen at run time.
template <class... Members>
struct Targets {
  /// Returns the best member that this CPU has and `cap` admits. The default is TILEWRIGHT_ISA.
  static Result<Isa> choose(std::optional<Isa> cap = std::nullopt) {
    if (!cap) {
      static const Result<Isa> from_environment = environment_cap();
      if (!from_environment.ok()) return from_environment;
      cap = *from_environment;
    }
    Isa chosen{};
    if (((chosen = Members::isa, chosen <= *cap && Members::available()) || ...)) return chosen;
    return invalid_value("none of the composition's targets runs on this CPU under the cap '",
                         name_of(*cap), "'; add arch::Portable to its Targets");
  }

  /// Calls `function` with the member that `isa` names. Returns false if there is none.
  template <class Function>
  static bool dispatch(Isa isa, const Function& function) {
    return ((Members::isa == isa && (function(Members{}), true)) || ...);
  }

  template <class Function>
  static void for_each_available(const Function& function) {
    ((Members::available() ? function(Members{}) : void()), ...);
  }

 private:
  [[gnu::cold]] static Result<Isa> environment_cap() {
    const char* name = std::getenv("TILEWRIGHT_ISA");
    if (name == nullptr || *name == '\0') return detail::rising_isas.back().isa;
    return parse_isa(name, "TILEWRIGHT_ISA");
  }
};

/// The one list that drives dispatch, tests and benchmarks.
#if defined(__x86_64__) && !defined(TILEWRIGHT_PORTABLE_ONLY)
using AllTargets = Targets<arch::Amx, arch::Avx512Bf16, arch::Avx512Vnni, arch::Avx512,
                           arch::AvxVnni, arch::Avx2, arch::Portable>;
#elif defined(__aarch64__) && !defined(TILEWRIGHT_PORTABLE_ONLY)
using AllTargets =
    Targets<arch::NeonBf16, arch::NeonI8mm, arch::NeonDot, arch::Neon, arch::Portable>;
#else
using AllTargets = Targets<arch::Portable>;
#endif

namespace arch {

/// The base target with the same vector type. Code that uses only the f32 atom is compiled for this
/// target, and so only once for each family of targets.
template <class Target>
using Plain = typename Target::template AtomFor<f32, f32>::Target;

}  // namespace arch
namespace detail {

/// Calls `function` with the `arch::Plain` target of the member that `isa` names.
template <class TargetList, class Function>
void on_target(Isa isa, const Function& function) {
  TargetList::dispatch(isa, [&]<class Target>(Target) { function(arch::Plain<Target>{}); });
}

}  // namespace detail
}  // namespace tilewright
