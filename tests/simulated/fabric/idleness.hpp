#pragma once

namespace towline::test::fabric {

/// Returns once no other thread of this process is running or ready to run, or after a second if
/// that does not happen. The fabric's thread calls it before each step of the model's clock.
void wait_for_other_threads_to_sleep();

}  // namespace towline::test::fabric
