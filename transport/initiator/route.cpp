#include <algorithm>

#include <towline/common/debug.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/initiator/connection.hpp>

namespace towline {
namespace {

/// This backend needs no keys, so it can serve the leases that were opened for any other backend.
constexpr std::string_view kFallbackBackend = "tcp";
/// Jobs wait this many times `peer_timeout` for a link with no path left. The peer still answers,
/// and a congested fabric or a link that is retraining can be silent for tens of seconds.
constexpr int kPatienceForRails = 3;

}  // namespace

Route::Route(Connection& connection, Runtime& runtime)
    : connection_(connection), runtime_(runtime), recovery_timer_(runtime.control()) {}

LinkSetup Route::setup_for(const std::string& backend) {
  const auto weak = connection_.weak_from_this();
  const auto request = [weak](const auto& body, LinkSetup::OnAnswer on_answer) {
    if (const auto live = weak.lock()) {
      live->request(body, std::move(on_answer));
    } else {
      on_answer({Code::kCancelled, "the connection was closed"}, {});
    }
  };
  return {
      .peer = connection_.address(),
      .backlog = backlog_,
      .offer =
          [request, backend](uint32_t slot, std::string_view offer, LinkSetup::OnAnswer on_answer) {
            request(LinkRequest{backend, slot, std::string(offer)}, std::move(on_answer));
          },
      .fence =
          [request, backend](uint32_t slot, LinkSetup::OnAnswer on_answer) {
            request(FenceRequest{backend, slot}, std::move(on_answer));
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

void Route::connect(NamedLink& named, const std::string& backend) {
  const std::shared_ptr<Link> link = runtime_.backend(backend).connect(setup_for(backend));
  std::unique_lock lock(mutex_);
  const Status closed = closed_;
  if (closed.ok()) named = {backend, link};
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
    // No warning is needed if the hardware is missing, the peer is on another host, or the peer
    // chose another backend.
    surprising |= failure.code() != Code::kNotFound && failure.code() != Code::kMismatch;
    const std::scoped_lock lock(mutex_);
    skipped_backends_ +=
        text(skipped_backends_.empty() ? "" : "; ", "no ", name, ": ", failure.message());
  }
  const Code code = failure.code() == Code::kNotFound ? Code::kResource : failure.code();
  Status(code, connection_.is_open() ? skipped_backends_ : failure.message())
      .within(text("cannot connect to ", connection_.address()))
      .check();
}

std::string Route::describe() const {
  const NamedLink& named = in_use();
  const std::string described = text(named.backend, ", ", named.link->describe());
  const std::scoped_lock lock(mutex_);
  if (&named == &fallback_)
    return text(described, " (", chosen_.backend, " is down: ", lost_.message(), ")");
  return skipped_backends_.empty() ? described : text(described, " (", skipped_backends_, ")");
}

void Route::reach_changed(const Status& lost) {
  std::unique_lock lock(mutex_);
  if (!closed_.ok()) return;
  lost_ = lost;
  const std::shared_ptr<Link> chosen = chosen_.link;
  lock.unlock();
  recovery_timer_.cancel();
  if (lost.ok()) {
    if (!on_fallback_.exchange(false)) return;
    fallback_.link->rest();
    if (chosen) chosen->wake(WakeScope::kAll);
    inform(text("reaching ", connection_.address(), " again over ", describe()));
    return;
  }

  const auto connection = connection_.shared_from_this();
  await_recovery(0);
  use_fallback();
  if (on_fallback_ || runtime_.options().backend != "auto" ||
      std::exchange(dialing_fallback_, true))
    return;
  runtime_.dial_in_background([this, connection] {
    const Status linked = attempt([&] { connect(fallback_, std::string(kFallbackBackend)); });
    runtime_.control().post([this, connection, linked] {
      dialing_fallback_ = false;
      if (linked.ok()) use_fallback();
    });
  });
}

void Route::await_recovery(int timeouts_waited) {
  recovery_timer_.start(
      runtime_.options().peer_timeout,
      [this, connection = connection_.shared_from_this(), timeouts_waited] {
        if (on_fallback_ || lost_.ok() || !connection->is_open()) return;
        const int waited = backlog_->has_jobs() ? timeouts_waited + 1 : 0;
        if (waited == kPatienceForRails || !attempt([&] { await_recovery(waited); }).ok()) {
          connection->close(lost_);
        }
      });
}

void Route::use_fallback() {
  {
    const std::scoped_lock lock(mutex_);
    if (!closed_.ok() || lost_.ok() || !fallback_.link || !chosen_.link) return;
  }
  recovery_timer_.cancel();
  on_fallback_ = true;
  fallback_.link->wake(WakeScope::kAll);
  warn(text("reaching ", connection_.address(), " over ", describe()));
}

WakeScope Route::submit(const std::shared_ptr<Job>& job, bool urgent) {
  TOWLINE_TRACE(job->trace_id, "queued ", format_bytes(job->batch().plan.nbytes()), " on ",
                backend());
  const WakeScope scope = backlog_->add(job, urgent);
  in_use().link->wake(scope);
  return scope;
}

void Route::stop(const std::shared_ptr<Job>& job, const Status& why) {
  backlog_->fail(job, why);
  chosen_.link->abandon(job);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Link> fallback = fallback_.link;
  lock.unlock();
  if (fallback) fallback->abandon(job);
}

void Route::close(const Status& why) {
  std::unique_lock lock(mutex_);
  closed_ = why;
  const std::array links{chosen_.link, fallback_.link};
  lock.unlock();
  backlog_->close(why);
  for (const auto& link : links) {
    if (link) link->close();
  }
  runtime_.control().post(
      [this, kept = connection_.shared_from_this()] { recovery_timer_.cancel(); });
}

}  // namespace towline
