// These tests fix the bytes of a node's requests and replies, of the messages between readers, and
// of what a version stores. docs/wire.md lists them.

#include <towline/common/file.hpp>
#include <towline/engine/pool/node/share_file.hpp>
#include <towline/engine/pool/protocol/mirror_messages.hpp>
#include <towline/engine/pool/protocol/requests.hpp>
#include <towline/engine/pool/protocol/version_layout.hpp>

#include "support/hex.hpp"
#include "support/scratch_folder.hpp"

namespace towline::test {
namespace {

using pooling::ContentId;
using pooling::NodeApi;
using pooling::NodeId;
using pooling::VersionRecord;

/// Returns the record of a durable, adopted version of seven bytes in two extents.
VersionRecord sample_record() {
  return {.info = {"m", 1, 2, 7, 3, 3, true},
          .content = ContentId{5},
          .layout_digest = 6,
          .extent_size = 4,
          .shares = {{NodeId{8}, "a", {0, 2}, true, false}, {NodeId{9}, "b", {1, 1}, false, true}},
          .published = 10,
          .epoch = pooling::Epoch{11},
          .adopted = true};
}

std::string record_bytes() {
  return from_hex(
      "04 0100000000000000 6d 0100000000000000 0200000000000000 "
      "0700000000000000 0300000000000000 0500000000000000 "
      "0600000000000000 0400000000000000 0a00000000000000 "
      "0b00000000000000 05 0800000000000000 0100000000000000 61 00000000 "
      "02000000 01 0900000000000000 0100000000000000 62 01000000 01000000 "
      "02");
}

/// Inside a message, the record follows its length.
std::string record_field() { return from_hex("8700000000000000") + record_bytes(); }

TEST(NodeBytes, VersionRecord) {
  EXPECT_EQ(sample_record().serialize(), record_bytes());
  const VersionRecord parsed = VersionRecord::parse(record_bytes());
  EXPECT_EQ(parsed.info, sample_record().info);
  EXPECT_EQ(parsed.serialize(), record_bytes());
}

TEST(NodeBytes, VersionRecordWithTagsAndAPreviousVersion) {
  VersionRecord record = sample_record();
  record.info.tags = {{"k", "vv"}};
  record.delta = true;
  record.previous = ContentId{12};
  std::string bytes = record_bytes();
  bytes[0] = 5;
  bytes.insert(66, from_hex("01 0c00000000000000 0100000000000000 0100000000000000 6b"
                            "0200000000000000 7676"));
  EXPECT_EQ(record.serialize(), bytes);
  EXPECT_EQ(VersionRecord::parse(bytes).info, record.info);
  EXPECT_EQ(VersionRecord::parse(bytes).serialize(), bytes);
}

TEST(NodeBytes, RequestsAboutChanges) {
  const towline::Run run{1, 2, 3, 4, 5, 6};
  const std::string runs = from_hex(
      "0100000000000000 0100000000000000 0200000000000000 0300000000000000"
      "0400000000000000 0500000000000000 0600000000000000");
  EXPECT_EQ(NodeApi::bytes_of(pooling::ComposeShareRequest{
                sample_record(), "l", {{sample_record(), {run}, true}}, false}),
            from_hex("03 0b") + record_field() + from_hex("0100000000000000 6c 0100000000000000") +
                record_field() + runs + from_hex("01 00"));
  EXPECT_EQ(NodeApi::bytes_of(pooling::AddChangesRequest{ContentId{7}, {}, {{8, 9}}}),
            from_hex("03 0c 0700000000000000 0000000000000000 0100000000000000"
                     "0800000000000000 0900000000000000"));
  EXPECT_EQ(
      NodeApi::bytes_of(pooling::ReadChangesRequest{
          ContentId{7}, {{ContentId{8}, 2, ChangeValues::kNewBits, 9, {run}}}}),
      from_hex("03 0d 0700000000000000 0100000000000000 0800000000000000 02 01 0900000000000000") +
          runs);
}

TEST(NodeBytes, NodeRecord) {
  const pooling::NodeRecord node{NodeId{1}, "a", "bb", 2, 3, true};
  const std::string bytes = from_hex(
      "03 0100000000000000 0100000000000000 61 0200000000000000 6262 "
      "0200000000000000 0300000000000000 01");
  EXPECT_EQ(node.serialize(), bytes);
  EXPECT_EQ(pooling::NodeRecord::parse(bytes), node);
}

TEST(NodeBytes, Sweep) {
  EXPECT_EQ(NodeApi::bytes_of(pooling::SweepRequest{pooling::SweepMode::kPatient}),
            from_hex("03 00 01"));
  EXPECT_EQ(encode(pooling::SweepRequest::Reply{{1, 2, 3}, {4, 5, 6}, 7}),
            from_hex("0100000000000000 0200000000000000 0300000000000000 "
                     "0400000000000000 0500000000000000 0600000000000000 "
                     "0700000000000000"));
}

TEST(NodeBytes, ReserveAndSeal) {
  EXPECT_EQ(NodeApi::bytes_of(pooling::ReserveShareRequest{sample_record(), "ll"}),
            from_hex("03 01") + record_field() + from_hex("0200000000000000 6c6c"));
  EXPECT_EQ(encode(pooling::ReserveShareRequest::Reply()), "");
  EXPECT_EQ(NodeApi::bytes_of(pooling::SealShareRequest{ContentId{5}}),
            from_hex("03 02 0500000000000000"));
  EXPECT_EQ(encode(pooling::SealShareRequest::Reply()), "");
}

TEST(NodeBytes, LayoutAndGather) {
  EXPECT_EQ(NodeApi::bytes_of(pooling::GetLayoutRequest{ContentId{5}}),
            from_hex("03 03 0500000000000000"));
  EXPECT_EQ(encode(pooling::GetLayoutRequest::Reply{"ll"}), "ll");
  EXPECT_EQ(NodeApi::bytes_of(pooling::GatherVersionRequest{sample_record()}),
            from_hex("03 04") + record_field());
  EXPECT_EQ(encode(pooling::GatherVersionRequest::Reply{'m', '@'}), "m@");
}

TEST(NodeBytes, Copy) {
  const pooling::CopySpec spec{.arc = {1, 2},
                               .before_node = NodeId{3},
                               .before_arc = {4, 5},
                               .supersedes = 6,
                               .displaces = 7,
                               .urgent = 8};
  EXPECT_EQ(NodeApi::bytes_of(pooling::CopyShareRequest{sample_record(), spec}),
            from_hex("03 05") + record_field() +
                from_hex("01000000 02000000 0300000000000000 04000000 05000000 06000000 0700 "
                         "0800"));
  EXPECT_EQ(encode(pooling::CopyShareRequest::Reply()), "");
}

TEST(NodeBytes, ListShares) {
  EXPECT_EQ(NodeApi::bytes_of(pooling::ListSharesRequest{ContentId{5}}),
            from_hex("03 06 0500000000000000"));
  pooling::ListSharesRequest::Reply reply{NodeId{8}, {}};
  reply.shares.push_back({.arc = {1, 2}, .dependable = 1});
  reply.shares.push_back({.arc = {3, 4}, .survives_restart = 1});
  EXPECT_EQ(encode(reply),
            from_hex("0800000000000000 01000000 02000000 0100 0000 03000000 04000000 "
                     "0000 0100"));
}

TEST(NodeBytes, BounceBuffers) {
  const pooling::BounceBufferSpec spec{9, ContentId{5}, {1, 2}, std::vector<uint32_t>{3, 4}};
  EXPECT_EQ(NodeApi::bytes_of(pooling::OpenReadBufferRequest{spec}),
            from_hex("03 07 0900000000000000 0500000000000000 01000000 02000000 03000000 "
                     "04000000"));
  EXPECT_EQ(NodeApi::bytes_of(pooling::OpenWriteBufferRequest{spec}),
            from_hex("03 08 0900000000000000 0500000000000000 01000000 02000000 03000000 "
                     "04000000"));
  EXPECT_EQ(
      NodeApi::bytes_of(pooling::AdoptShareRequest{pooling::ContentId{1}, {SocketName{2}, 3}}),
      from_hex("03 0a 0100000000000000 0200000000000000 0300000000000000"));
  pooling::CloseBufferRequest close{9};
  EXPECT_EQ(NodeApi::bytes_of(close), from_hex("03 09 0900000000000000"));
  close.written.push_back({1, 2, 3, 4, 5, 6});
  EXPECT_EQ(NodeApi::bytes_of(close),
            from_hex("03 09 0900000000000000 0100000000000000 0200000000000000 "
                     "0300000000000000 0400000000000000 0500000000000000 "
                     "0600000000000000"));
  EXPECT_EQ(encode(pooling::OpenReadBufferRequest::Reply(),
                   pooling::OpenWriteBufferRequest::Reply(), pooling::CloseBufferRequest::Reply()),
            "");
}

TEST(NodeBytes, Mirrors) {
  EXPECT_EQ(encode(pooling::MirrorAddress{{}, "a", "ss", "g"}),
            from_hex("03 0100000000000000 61 0200000000000000 7373 0100000000000000 67"));
  EXPECT_EQ(pooling::MirrorApi::bytes_of(pooling::AwaitChunkRequest{"g", 7}),
            from_hex("03 0100000000000000 67 0700000000000000"));
  EXPECT_EQ(encode(pooling::AwaitChunkRequest::Reply()), "");
}

TEST(NodeBytes, VersionLayout) {
  const ScratchFolder folder;
  const std::string header =
      R"({"__metadata__":{"k":"vv"},"w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})";
  folder.put("model.safetensors", encode(header) + "xy");
  folder.put("config.json", "{}");
  const pooling::CheckpointImage image{Checkpoint(folder.path())};
  EXPECT_EQ(image.layout().serialize(),
            from_hex("01 0400000000000000 0100000000000000 77 00 0000000000000000 01 "
                     "0200000000000000 0100000000000000 0b00000000000000 "
                     "017374656d2f6d6f64656c 00 0000000000000000 01 0000000000000000 "
                     "0100000000000000 0900000000000000 016d65746164617461 00 "
                     "0200000000000000 01 1300000000000000 0100000000000000 "
                     "1100000000000000 0166696c652f636f6e6669672e6a736f6e 00 "
                     "1500000000000000 01 0200000000000000 0100000000000000"));
  const Memory bytes(Allocation::create(image.layout().nbytes()));
  image.read({0, bytes.size()}, bytes);
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(bytes.spans()[0].data), bytes.size()),
            "xy" + from_hex("0100000000000000 6b 0200000000000000 7676") + "{}");
}

TEST(NodeBytes, ShareFile) {
  const ScratchFolder folder;
  const std::string data = "abcdefg";
  pooling::Quota disk(pooling::Quota::Medium::kDisk, data.size());
  pooling::ShareFile share(folder.path(), {sample_record(), "ll", {0, 2}}, disk.count(data.size()));
  share.write(0, std::as_bytes(std::span(data)));
  share.commit();

  const std::string stamp = from_hex("0100000000000000 0b00000000000000 a8595be3ec0098b4");
  const std::string header =
      record_field() + from_hex(
                           "0200000000000000 6c6c 00000000 02000000 9098a8536fa99764 "
                           "66548be7387059d3");
  const std::string sum = from_hex("b100000000000000 ed10d1e5bbda1f10");
  const auto block = [](std::string bytes) { return bytes.append(4096 - bytes.size(), '\0'); };
  const std::filesystem::path path = folder.path() / list_folder(folder.path()).at(0);
  const InputFile file(path);
  EXPECT_EQ(file.read(0, file.size()),
            block(stamp) + block(sum + header) + block(data) + header + sum);

  pooling::ShareFileHeader found;
  const pooling::ShareFile reopened(path, found, disk);
  EXPECT_EQ(found.record.serialize(), record_bytes());
  EXPECT_EQ(found.layout, "ll");
  EXPECT_EQ(found.arc, (pooling::Arc{0, 2}));
}

}  // namespace
}  // namespace towline::test
