#include "simulated/fabric/idleness.hpp"

#include <fcntl.h>

#include <array>
#include <filesystem>
#include <thread>

#include <towline/common/descriptor.hpp>
#include <towline/common/units.hpp>

namespace towline::test::fabric {
namespace {

bool is_awake(const std::filesystem::path& task) {
  const Descriptor file(::open((task / "stat").c_str(), O_RDONLY | O_CLOEXEC));
  // The state follows the thread's name, which is in brackets.
  std::array<char, 48> start{};
  if (!file || ::read(file.get(), start.data(), start.size() - 1) <= 0) return false;
  const std::string_view line = start.data();
  const char state = line.at(line.rfind(')') + 2);
  return state == 'R' || state == 'D';
}

bool others_sleep() {
  const std::string own = std::to_string(::gettid());
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    if (task.path().filename() != own && is_awake(task.path())) return false;
  }
  return true;
}

}  // namespace

void wait_for_other_threads_to_sleep() {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  // One pass can miss a thread that is woken behind it, so two in a row must agree.
  for (int quiet_passes = 0; quiet_passes < 2 && Clock::now() < deadline;) {
    quiet_passes = others_sleep() ? quiet_passes + 1 : 0;
    if (quiet_passes == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

}  // namespace towline::test::fabric
