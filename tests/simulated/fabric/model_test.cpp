// These tests use plain verbs to show that the model refuses and limits what it claims to. Without
// them, a backend could pass on a model that checks nothing.

#include <infiniband/verbs.h>

#include "transport/backends/fabric/fabric_test.hpp"

namespace towline::test::fabric {
namespace {

constexpr unsigned kReadable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;

/// A queue pair and a registered buffer, on one port of a new host.
class RawEnd {
 public:
  RawEnd(const HostTable& table, std::string_view name, char filler)
      : port{add_host(table), std::string(name)}, bytes(kMiB, filler) {
    show_host(port.host);
    ibv_device** list = ibv_get_device_list(nullptr);
    for (ibv_device** device = list; *device != nullptr; ++device) {
      if ((*device)->name == name) context_ = ibv_open_device(*device);
    }
    ibv_free_device_list(list);
    domain_ = ibv_alloc_pd(context_);
    region = ibv_reg_mr_iova2(domain_, bytes.data(), bytes.size(),
                              reinterpret_cast<uintptr_t>(bytes.data()), kReadable);
    queue_ = ibv_create_cq(context_, 2, nullptr, nullptr, 0);
    ibv_qp_init_attr shape{nullptr, queue_, queue_, nullptr, {64, 1, 1, 1, 0}, IBV_QPT_RC, 0};
    pair_ = ibv_create_qp(domain_, &shape);
  }
  RawEnd(const RawEnd&) = delete;
  RawEnd& operator=(const RawEnd&) = delete;
  ~RawEnd() {
    ibv_destroy_qp(pair_);
    ibv_destroy_cq(queue_);
    ibv_dereg_mr(region);
    ibv_dealloc_pd(domain_);
    ibv_close_device(context_);
  }

  /// Returns an `errno` value.
  int connect(const RawEnd& other) {
    ibv_qp_attr wanted{};
    wanted.port_num = 1;
    wanted.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    wanted.path_mtu = IBV_MTU_4096;
    wanted.dest_qp_num = other.pair_->qp_num;
    wanted.timeout = 10;
    ibv_port_attr theirs{};
    ibv_query_port(other.context_, 1, &theirs);
    wanted.ah_attr.dlid = theirs.lid;
    if (ibv_gid_entry entry{}; ibv_query_gid_ex(other.context_, 1, 3, &entry, 0) == 0) {
      wanted.ah_attr.is_global = 1;
      wanted.ah_attr.grh = {entry.gid, 0, 3, 255, 0};
    }
    const auto move = [&](ibv_qp_state state, int mask) {
      wanted.qp_state = state;
      return ibv_modify_qp(pair_, &wanted, mask | IBV_QP_STATE);
    };
    move(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    const int reason =
        move(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    return reason != 0 ? reason
                       : move(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                               IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  /// Posts a chain of `count` copies of the request, of which the last is signalled.
  int post(ibv_send_wr work, int count = 1) {
    std::vector chain(count, work);
    for (int index = 1; index < count; ++index) chain[index - 1].next = &chain[index];
    chain.back().send_flags = IBV_SEND_SIGNALED;
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(pair_, chain.data(), &refused);
  }

  ibv_wc_status run(const ibv_send_wr& work, int count = 1) {
    EXPECT_EQ(post(work, count), 0);
    ibv_wc completion{};
    EXPECT_TRUE(eventually([&] { return ibv_poll_cq(queue_, 1, &completion) == 1; }));
    return completion.status;
  }

  const PortName port;
  std::string bytes;
  ibv_mr* region = nullptr;

 private:
  ibv_context* context_ = nullptr;
  ibv_pd* domain_ = nullptr;
  ibv_cq* queue_ = nullptr;
  ibv_qp* pair_ = nullptr;
};

/// Two connected ends, and a read of the whole of the far one's buffer.
struct RawPair {
  explicit RawPair(const HostTable& table = host_table("dgx"), std::string_view far_port = "mlx5_0")
      : near(table, "mlx5_0", 'n'), far(table, far_port, 'f') {
    EXPECT_EQ(near.connect(far), 0);
    EXPECT_EQ(far.connect(near), 0);
    read.opcode = IBV_WR_RDMA_READ;
    read.sg_list = &entry;
    read.num_sge = 1;
    read.wr.rdma = {reinterpret_cast<uintptr_t>(far.bytes.data()), far.region->rkey};
  }

  RawEnd near;
  RawEnd far;
  ibv_sge entry{reinterpret_cast<uintptr_t>(near.bytes.data()), kMiB, near.region->lkey};
  ibv_send_wr read{};
};

using TheModel = FabricTest;

TEST_F(TheModel, MovesBytesAtTheRateOfTheSlowestResource) {
  for (const auto& [gigabits, rate] :
       {std::pair(400, kQueuePairReadRate), std::pair(100, 12.5e9)}) {
    RawPair ends(with_ports(host_table("dgx"), [&](PortTable& port) { port.gigabits = gigabits; }));
    EXPECT_EQ(ends.near.run(ends.read, 64), IBV_WC_SUCCESS);
    EXPECT_TRUE(ends.near.bytes == std::string(kMiB, 'f'));
    EXPECT_NEAR(take_traffic().rate() / rate, 0.99, 0.01);
  }
}

TEST_F(TheModel, CountsCrossings) {
  RawPair ends(host_table("dgx"), "mlx5_11");
  ends.near.run(ends.read);
  const Traffic traffic = take_traffic();
  EXPECT_EQ(traffic.bytes(&Flow::crosses_rail), kMiB);
  EXPECT_EQ(traffic.bytes(&Flow::crosses_socket), kMiB);
}

TEST_F(TheModel, ChecksKeysBoundsAndRights) {
  const auto status_with = [](void (*change)(RawPair&)) {
    RawPair ends;
    change(ends);
    const ibv_wc_status status = ends.near.run(ends.read);
    EXPECT_TRUE(ends.near.bytes.front() == 'n' && ends.far.bytes.front() == 'f');
    EXPECT_EQ(ends.near.run(ends.read), IBV_WC_WR_FLUSH_ERR);
    return status;
  };
  EXPECT_EQ(status_with([](RawPair& ends) { ends.read.wr.rdma.rkey = ends.near.region->rkey; }),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(status_with([](RawPair& ends) { ++ends.read.wr.rdma.remote_addr; }),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(status_with([](RawPair& ends) { ends.read.opcode = IBV_WR_RDMA_WRITE; }),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(status_with([](RawPair& ends) { ++ends.entry.addr; }), IBV_WC_LOC_PROT_ERR);
  EXPECT_THAT(take_misuses(), ElementsAre(HasSubstr("bad local key")));
}

TEST_F(TheModel, LosesPacketsThatHaveNoWay) {
  const auto status_after = [](const char* host, void (*change)(const PortName&)) {
    RawPair ends(host_table(host));
    change(ends.near.port);
    return ends.near.run(ends.read);
  };
  EXPECT_EQ(status_after("roce_flat", [](const PortName& /*port*/) {}), IBV_WC_SUCCESS);
  EXPECT_EQ(status_after("roce_flat", move_gid), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(status_after("dgx", change_lid), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(status_after("dgx", [](const PortName& port) { set_port_up(port, false); }),
            IBV_WC_RETRY_EXC_ERR);
  RawPair limited(
      with_ports(host_table("dgx"), [](PortTable& port) { port.partitions = {0x7fff}; }));
  EXPECT_EQ(limited.near.run(limited.read), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(TheModel, FindsNoRouteBetweenIsolatedRails) {
  set_resolution_timeout(1ms);
  RawEnd near(host_table("roce_isolated"), "mlx5_0", 0);
  const RawEnd far(host_table("roce_isolated"), "mlx5_3", 0);
  EXPECT_EQ(near.connect(far), ETIMEDOUT);
}

TEST_F(TheModel, ReportsOverruns) {
  RawPair ends;
  set_path(ends.far.port, PathState::kPaused);
  EXPECT_EQ(ends.near.post(ends.read, 65), EINVAL);
  EXPECT_THAT(take_misuses(), ElementsAre(HasSubstr("send queue is full")));
  // Each request is flushed with an entry of its own, and the queue has room for two.
  set_path(ends.far.port, PathState::kBlackHole);
  std::vector<std::string> misuses;
  EXPECT_TRUE(eventually([&] { return !(misuses = take_misuses()).empty(); }));
  EXPECT_THAT(misuses,
              ::testing::AllOf(::testing::SizeIs(62), ::testing::Each(HasSubstr("overran"))));
}

}  // namespace
}  // namespace towline::test::fabric
