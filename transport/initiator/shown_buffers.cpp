#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/shown_buffers.hpp>

namespace towline {

class ShownBuffers::ShownBuffer final : public Allocation::Dependent {
 public:
  ShownBuffer(ShownBuffers& list, const Allocation& owner)
      : list_(list),
        connection_(list.connection_.weak_from_this()),
        owner_(&owner),
        keeper_(owner.keeper()),
        handle_(owner.device()->share(owner)) {}

  void owner_died() noexcept override {
    const std::shared_ptr<Connection> connection = connection_.lock();
    if (!connection || connection->runtime().control().inherited()) return;
    static_cast<void>(attempt([&] {
      std::unique_lock lock(list_.mutex_);
      const std::shared_ptr<ShownBuffer> self = list_.by_owner_.extract(owner_).mapped();
      lock.unlock();
      connection->request(UnmapSourceRequest{handle_},
                          [self](const Status&, const std::string&) {});
    }));
  }

 private:
  ShownBuffers& list_;
  const std::weak_ptr<Connection> connection_;
  const Allocation* const owner_;
  const std::shared_ptr<const void> keeper_;
  const std::string handle_;
};

void ShownBuffers::add(const Memory& memory) {
  const std::scoped_lock lock(mutex_);
  for (const Span& span : memory.spans()) {
    if (by_owner_.contains(span.owner.get())) continue;
    const auto shown = std::make_shared<ShownBuffer>(*this, *span.owner);
    span.owner->add_dependent(shown);
    by_owner_.emplace(span.owner.get(), shown);
  }
}

}  // namespace towline
