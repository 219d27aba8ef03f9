// These tests send a node requests about changes that no honest client would.

#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

using pooling::kNodeApi;
using pooling::ReadChangesRequest;
using pooling::VersionRecord;

class ChangeRequests : public ::testing::Test {
 protected:
  static constexpr uint64_t kBytes = 50'000;

  ChangeRequests() {
    pool_.publish("m", tensors_, {.delta = true});
    first_ = client_->directory().records("m").at(0);
  }

  ReadChangesRequest changes_in(const VersionRecord& version,
                                std::vector<towline::Run> runs) const {
    return {version.content,
            {{first_.content, 1, ChangeValues::kDifferences, UINT64_MAX, std::move(runs)}}};
  }

  const AgentOptions options_{.backend = "tcp", .token = "test"};
  const PoolNode node_{options_};
  const Pool pool_{node_.address(), options_};
  const std::shared_ptr<pooling::PoolClient> client_ =
      pooling::PoolClient::connect(node_.address(), Agent(options_));
  const Peer peer_ = client_->agent().connect(node_.address());
  const TensorSet tensors_ = shaped({kBytes}, 1);
  VersionRecord first_;
};

TEST_F(ChangeRequests, AskingAboutAHalfWrittenDraftLeavesNoTrace) {
  pooling::VersionDraft draft(*client_, "m", pack_layout(tensors_.layout()), 1, {.delta = true});
  const auto write = [&] {
    write_draft(client_->peers(), draft.extent_map(), pooling::plan_range(0, 0, kBytes),
                tensors_.memory(), {});
  };
  const ReadChangesRequest request = changes_in(draft.extent_map().record(), {{0, 0, kBytes}});
  write();
  EXPECT_FALSE(kNodeApi.call(peer_, request).at(0));

  tensors_.memory().spans()[0].data[7] ^= std::byte{1};
  write();
  draft.commit();
  EXPECT_THAT(
      kNodeApi.call(peer_, request).at(0),
      ::testing::Optional(::testing::ElementsAre(::testing::Field(&ChangeBlock::count, 1))));
}

TEST_F(ChangeRequests, OneThatRepeatsItsBytesWithoutEndIsRefused) {
  pool_.publish("m", tensors_, {.delta = true});
  const VersionRecord second = client_->directory().records("m").at(1);
  EXPECT_TRUE(kNodeApi.call(peer_, changes_in(second, {{0, 0, kBytes}})).at(0));
  for (const auto& runs : {std::vector<towline::Run>(10'000, {0, 0, kBytes}),
                           std::vector<towline::Run>{{0, 0, 4, uint64_t{1} << 62U}}}) {
    EXPECT_ERROR(kNodeApi.call(peer_, changes_in(second, runs)), FormatError, "more than");
  }
}

TEST_F(ChangeRequests, ADraftThatFollowsNoVersionTakesNoChanges) {
  VersionRecord draft = first_;
  draft.content = pooling::ContentId{7};
  const auto pin = client_->directory().pin_draft(draft.content);
  const std::string layout = pack_layout(tensors_.layout()).serialize();
  EXPECT_THROW(kNodeApi.call(peer_, pooling::ComposeShareRequest{draft, layout, {}, true}), Error);
  EXPECT_THROW(kNodeApi.call(peer_, pooling::AddChangesRequest{draft.content, {}, {}}), Error);
  EXPECT_TRUE(holds(pool_.open("m")->pull(), 1));
}

}  // namespace
}  // namespace towline::test
