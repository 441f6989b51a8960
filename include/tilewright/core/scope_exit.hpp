#pragma once

namespace tilewright::detail {

/// Calls a function when the scope ends, whether by a return or by an exception.
template <class Function>
class ScopeExit {
 public:
  explicit ScopeExit(Function function) : function_(function) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { function_(); }

 private:
  Function function_;
};

}  // namespace tilewright::detail
