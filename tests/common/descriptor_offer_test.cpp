// These tests cover the handing of descriptors to another process, and copying on several threads.

#include <sys/mman.h>
#include <sys/stat.h>

#include <barrier>

#include <towline/common/descriptor_offer.hpp>
#include <towline/common/parallel.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

Descriptor file_of_size(uint64_t size) {
  Descriptor file(::memfd_create("offered", MFD_CLOEXEC));
  if (size == 2 || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0) {
    throw ResourceError("refused");
  }
  return file;
}

TEST(DescriptorOffers, OnlyALiveOffersOwnTicketFetchesItsDescriptors) {
  std::optional<DescriptorOffer> offer(std::in_place, 4, file_of_size);
  const DescriptorTicket ticket = offer->ticket();
  for (const uint64_t index : {3, 0, 1}) {
    struct stat status{};
    ASSERT_EQ(::fstat(fetch_descriptor(ticket, index).get(), &status), 0);
    EXPECT_EQ(status.st_size, index);
  }
  EXPECT_ERROR(fetch_descriptor(ticket, 2), ResourceError, "did not hand over");
  EXPECT_ERROR(fetch_descriptor(ticket, 4), ResourceError, "did not hand over");
  EXPECT_ERROR(fetch_descriptor({ticket.server, ticket.secret - 1}), ResourceError, "hand over");
  offer.reset();
  EXPECT_ERROR(fetch_descriptor(ticket), ResourceError, "did not hand over");
}

TEST(ParallelWork, AllThreadsRunAtOnceAndHearOfTheFirstFailure) {
  std::barrier together(3);
  std::atomic<int> begun = 0;
  const auto work = [&](const std::atomic<bool>& failed) {
    together.arrive_and_wait();
    if (++begun == 2) throw FormatError("the second broke");
    while (!failed) std::this_thread::yield();
    throw ResourceError("a later one broke");
  };
  EXPECT_ERROR(run_in_parallel(3, work), FormatError, "the second broke");
  EXPECT_EQ(begun, 3);
}

}  // namespace
}  // namespace towline::test
