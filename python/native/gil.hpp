#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <memory>

#include "errors.hpp"
#include "tilewright/core/interrupt.hpp"
#include "tilewright/runtime/context.hpp"

// Running the operators without the GIL, and with Python's signal handlers.

namespace tilewright::python {

/// Calls `take` to acquire the GIL. A daemon thread that does so while the interpreter exits is
/// unwound by force, which its callers cannot survive, so it sleeps until the process exits.
template <class Function>
auto take_gil(const Function& take) noexcept {
  try {
    return take();
  } catch (...) {
    for (;;) pause();
  }
}

template <class Function>
auto with_gil(const Function& function) {
  PyGILState_STATE before = take_gil(PyGILState_Ensure);
  const std::unique_ptr<PyGILState_STATE, void (*)(PyGILState_STATE*)> held(
      &before, [](PyGILState_STATE* state) { PyGILState_Release(*state); });
  return function();
}

/// Runs the handlers of pending signals, and returns whether an exception is now set. Only the main
/// thread runs handlers, so other threads return without waiting for the GIL.
inline bool signal_handler_raised() {
  if (syscall(SYS_gettid) != getpid()) return false;
  return with_gil([] { return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0; });
}

/// Calls `function` without the GIL, and returns its result. If a signal's handler raises
/// meanwhile, as Ctrl-C's does, the operators in it stop, and that exception is raised here.
/// It is refused while a graph records; `run_or_record` is for the operators that one can hold.
template <class Function>
auto without_gil(const Function& function) {
  check(tilewright::detail::check_not_recording());
  tilewright::detail::Interrupt interrupt(signal_handler_raised);
  try {
    const tilewright::detail::InterruptScope scope(&interrupt);
    const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(
        PyEval_SaveThread(),
        [](PyThreadState* state) { take_gil([=] { PyEval_RestoreThread(state); }); });
    auto result = function();
    if (!interrupt.was_requested()) return result;
  } catch (...) {
    if (PyErr_Occurred() == nullptr) throw;
  }
  throw nb::python_error();
}

/// Returns a callback for a search that runs without the GIL. It checks for signals, and calls
/// `progress` unless that is None.
inline auto progress_reporter(nb::handle progress) {
  return [progress](double done) {
    with_gil([&] {
      if (PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0) throw nb::python_error();
      if (!progress.is_none()) progress(done);
    });
  };
}

}  // namespace tilewright::python
