#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include <deque>

#include <towline/common/process.hpp>
#include <towline/engine/pool/monitor.hpp>
#include <towline/engine/pool/node/metrics.hpp>
#include <towline/transport/io/acceptor.hpp>

namespace towline {
namespace {

namespace http = boost::beast::http;

/// Reads one HTTP request, and answers it. It belongs to the monitor's thread.
class Scrape : public std::enable_shared_from_this<Scrape> {
 public:
  Scrape(const PoolNode& node, Loop& loop, Acceptor::Socket socket)
      : node_(node), socket_(std::move(socket)), deadline_(loop) {}

  void start() {
    const auto self = shared_from_this();
    deadline_.start(std::chrono::seconds(10), [self] { self->drop(); });
    http::async_read(socket_, unparsed_, request_, [self](boost::system::error_code error, size_t) {
      if (error || !attempt([&] { self->answer(); }).ok()) self->drop();
    });
  }

  void drop() {
    boost::system::error_code ignored;
    socket_.close(ignored);
    deadline_.cancel();
  }

 private:
  void answer() {
    const std::string_view target(request_.target().data(), request_.target().size());
    const std::string_view path = target.substr(0, target.find('?'));
    response_.set(http::field::content_type, "text/plain; charset=utf-8");
    if (request_.method() != http::verb::get && request_.method() != http::verb::head) {
      response_.result(http::status::method_not_allowed);
      response_.set(http::field::allow, "GET, HEAD");
    } else if (path == "/metrics") {
      response_.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
      response_.body() = pooling::format_metrics(node_);
    } else if (path == "/health") {
      const Status health = node_.health();
      if (!health.ok()) response_.result(http::status::service_unavailable);
      response_.body() = text(health.ok() ? "ok" : health.message(), '\n');
    } else {
      response_.result(http::status::not_found);
      response_.body() = "there are /metrics and /health\n";
    }
    response_.keep_alive(false);
    response_.prepare_payload();
    if (request_.method() == http::verb::head) response_.body().clear();
    http::async_write(
        socket_, response_,
        [self = shared_from_this()](boost::system::error_code, size_t) { self->drop(); });
  }

  const PoolNode& node_;
  Acceptor::Socket socket_;
  Timer deadline_;
  boost::beast::flat_buffer unparsed_;
  http::request<http::empty_body> request_;
  http::response<http::string_body> response_;
};

}  // namespace

class NodeMonitor::MonitorState {
 public:
  MonitorState(const PoolNode& node, const Address& listen)
      : acceptor_(std::make_shared<Acceptor>(loop_, listen)), address_(acceptor_->address().str()) {
    loop_.post([this, &node] {
      acceptor_->accept([this, &node](Acceptor::Socket socket) {
        // The oldest connections are dropped, so that idle ones neither use up the node's
        // descriptors nor keep out a real scrape.
        constexpr size_t kMostScrapes = 64;
        std::erase_if(scrapes_, [](const auto& scrape) { return scrape.expired(); });
        keep_newest(kMostScrapes - 1);
        const auto scrape = std::make_shared<Scrape>(node, loop_, std::move(socket));
        scrapes_.push_back(scrape);
        scrape->start();
      });
    });
  }
  MonitorState(const MonitorState&) = delete;
  MonitorState& operator=(const MonitorState&) = delete;

  ~MonitorState() {
    loop_.post([this] {
      acceptor_->close();
      keep_newest(0);
    });
    loop_.stop();
  }

  const std::string& address() const { return address_; }

 private:
  void keep_newest(size_t count) {
    for (; scrapes_.size() > count; scrapes_.pop_front()) {
      if (const auto oldest = scrapes_.front().lock()) oldest->drop();
    }
  }

  Loop loop_{"towline-monitor"};
  const std::shared_ptr<Acceptor> acceptor_;
  const std::string address_;
  std::deque<std::weak_ptr<Scrape>> scrapes_;
};

NodeMonitor::NodeMonitor(const PoolNode& node, std::string_view listen)
    : state_(make_process_bound<MonitorState>(node, Address::parse(listen))) {}

const std::string& NodeMonitor::address() const { return state_->address(); }

}  // namespace towline
