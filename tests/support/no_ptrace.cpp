// no_ptrace COMMAND [ARG...]: runs a test where no process may read another's memory.

#include <unistd.h>

#include <cstdio>

#include "support/machine.hpp"

int main(int count, char** words) {
  if (count < 2) return 2;
  towline::test::deny_ptrace();
  ::execv(words[1], words + 1);
  std::perror(words[1]);
  return 1;
}
