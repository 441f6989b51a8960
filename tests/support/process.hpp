#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <functional>

namespace tilewright::test {

/// Whether `check` returns true in a forked child, without crashing or hanging.
inline bool holds_in_child(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace tilewright::test
