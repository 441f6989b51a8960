#pragma once

#include <concepts>
#include <type_traits>

namespace tilewright {

template <class Signature>
class FunctionRef;

/// A borrowed callable. Unlike std::function, it never allocates.
template <class Outcome, class... Arguments>
class FunctionRef<Outcome(Arguments...)> {
 public:
  template <class Function>
  FunctionRef(const Function& function) requires(!std::same_as<Function, FunctionRef> &&
                                                 std::invocable<const Function&, Arguments...>)
      : function_(&function), call_([](const void* erased, Arguments... arguments) {
          return static_cast<Outcome>((*static_cast<const Function*>(erased))(arguments...));
        }) {}

  Outcome operator()(Arguments... arguments) const { return call_(function_, arguments...); }

 private:
  const void* function_;
  Outcome (*call_)(const void*, Arguments...);
};

}  // namespace tilewright
