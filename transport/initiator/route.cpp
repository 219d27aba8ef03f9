#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/initiator/connection.hpp>

namespace towline {
namespace {

/// It needs no keys, so it can serve the leases that were opened for any other backend.
constexpr std::string_view kSpare = "tcp";

}  // namespace

Route::Route(Connection& connection, Runtime& runtime)
    : connection_(connection), runtime_(runtime), patience_(runtime.control()) {}

LinkSetup Route::setup_for(const std::string& backend) {
  const auto weak = connection_.weak_from_this();
  const auto request = [weak, backend](MessageKind kind, uint32_t slot, std::string_view offer,
                                       LinkSetup::OnAnswer on_answer) {
    if (const auto live = weak.lock()) {
      live->request(kind, Encoder().put_string(backend).put(slot).put_string(offer).take(),
                    std::move(on_answer));
    } else {
      on_answer({Code::kCancelled, "the connection was closed"}, {});
    }
  };
  return {
      .peer = connection_.address(),
      .backlog = backlog_,
      .offer = std::bind_front(request, MessageKind::kLink),
      .fence =
          [request](uint32_t slot, LinkSetup::OnAnswer on_answer) {
            request(MessageKind::kFence, slot, {}, std::move(on_answer));
          },
      .open_stream = [this] { return connection_.open_stream(); },
      .on_reach =
          [this, weak](const Status& lost) {
            if (const auto live = weak.lock()) {
              runtime_.control().post([this, live, lost] { reach_changed(lost); });
            }
          },
      .on_failure =
          [weak](const Status& why) {
            if (const auto live = weak.lock()) live->close(why);
          },
  };
}

void Route::connect(Path& path, const std::string& backend) {
  const std::shared_ptr<Link> link = runtime_.backend(backend).connect(setup_for(backend));
  std::unique_lock lock(mutex_);
  const Status closed = closed_;
  if (closed.ok()) path = {backend, link};
  lock.unlock();
  if (!closed.ok()) link->close();
  closed.check();
}

void Route::establish() {
  bool surprising = false;
  Status failure;
  for (const std::string& name : runtime_.backend_names()) {
    try {
      connect(chosen_, name);
      if (surprising) warn(text("reaching ", connection_.address(), " over ", describe()));
      return;
    } catch (const Error&) {
      failure = Status::current();
    }
    if (!connection_.is_open()) break;
    // Lacking the hardware, another host, or the peer's choice of backend needs no warning.
    surprising |= failure.code() != Code::kNotFound && failure.code() != Code::kMismatch;
    const std::scoped_lock lock(mutex_);
    passed_over_ += text(passed_over_.empty() ? "" : "; ", "no ", name, ": ", failure.message());
  }
  const Code code = failure.code() == Code::kNotFound ? Code::kResource : failure.code();
  Status(code, connection_.is_open() ? passed_over_ : failure.message())
      .within(text("cannot connect to ", connection_.address()))
      .check();
}

std::string Route::backend() const { return in_use().backend; }

std::string Route::describe() const {
  const Path& path = in_use();
  const std::string described = text(path.backend, ", ", path.link->describe());
  const std::scoped_lock lock(mutex_);
  if (&path == &spare_)
    return text(described, " (", chosen_.backend, " is down: ", lost_.message(), ")");
  return passed_over_.empty() ? described : text(described, " (", passed_over_, ")");
}

void Route::reach_changed(const Status& lost) {
  std::unique_lock lock(mutex_);
  if (!closed_.ok()) return;
  lost_ = lost;
  const std::shared_ptr<Link> chosen = chosen_.link;
  lock.unlock();
  patience_.cancel();
  if (lost.ok()) {
    if (!on_spare_.exchange(false)) return;
    spare_.link->rest();
    if (chosen) chosen->wake(WakeScope::kAll);
    inform(text("reaching ", connection_.address(), " again over ", describe()));
    return;
  }

  const auto connection = connection_.shared_from_this();
  patience_.start(runtime_.options().peer_timeout, [this, connection, lost] {
    if (!on_spare_ && !lost_.ok()) connection->close(lost);
  });
  use_spare();
  if (on_spare_ || runtime_.options().backend != "auto" || std::exchange(dialing_spare_, true))
    return;
  runtime_.dial_in_background([this, connection] {
    const Status linked = attempt([&] { connect(spare_, std::string(kSpare)); });
    runtime_.control().post([this, connection, linked] {
      dialing_spare_ = false;
      if (linked.ok()) use_spare();
    });
  });
}

void Route::use_spare() {
  {
    const std::scoped_lock lock(mutex_);
    if (!closed_.ok() || lost_.ok() || !spare_.link || !chosen_.link) return;
  }
  patience_.cancel();
  on_spare_ = true;
  spare_.link->wake(WakeScope::kAll);
  warn(text("reaching ", connection_.address(), " over ", describe()));
}

WakeScope Route::submit(const std::shared_ptr<Job>& job, bool urgent) {
  const WakeScope demand = backlog_->add(job, urgent);
  in_use().link->wake(demand);
  return demand;
}

void Route::stop(const std::shared_ptr<Job>& job, const Status& why) {
  backlog_->fail(job, why);
  chosen_.link->abandon(job);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Link> spare = spare_.link;
  lock.unlock();
  if (spare) spare->abandon(job);
}

void Route::close(const Status& why) {
  std::unique_lock lock(mutex_);
  closed_ = why;
  const std::array links{chosen_.link, spare_.link};
  lock.unlock();
  backlog_->close(why);
  for (const auto& link : links) {
    if (link) link->close();
  }
  runtime_.control().post([this, kept = connection_.shared_from_this()] { patience_.cancel(); });
}

}  // namespace towline
