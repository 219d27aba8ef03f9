// This is the prefill or the decode process of kv_soak. It reuses a request's pages the moment that
// it may.
//
//   start LAYOUT PAGE_SIZE
//   offer REQUEST TOKENS LEASE_MS LAYERWISE   gives the ticket
//   pull REQUEST START TOKENS TICKET
//   cancel REQUEST
//   await REQUEST                             gives its outcome
//   verdict                                   says if any page has been found wrong
//   audit                                     the same, once all are free; they must come back

#include <future>
#include <iostream>
#include <map>
#include <thread>

#include "support/child.hpp"
#include "support/dice.hpp"
#include "support/paged.hpp"

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace towline::test {
namespace {

using namespace std::chrono_literals;

class KvNode : Dice {
 public:
  KvNode(const Agent& agent, const Paged::Spec& spec)
      : paged_(spec),
        cache_(agent, paged_.tensors(), paged_.options()),
        free_(shuffled(spec.pages)) {}

  std::string obey(const std::string& verb, std::istream& line) {
    uint64_t request = 0;
    line >> request;
    if (verb == "offer") return offer(request, line);
    if (verb == "pull") return pull(request, line);
    if (verb == "await") {
      const Status outcome = requests_.at(request).end.get();
      return outcome.ok() ? "ok" : outcome.message();
    }
    if (verb == "cancel") requests_.at(request).cancel();
    if (verb == "audit") audit();
    const std::scoped_lock lock(mutex_);
    return verdict_;
  }

 private:
  struct Request {
    std::function<void()> cancel;
    std::shared_future<Status> end;
  };

  void expect(bool holds, std::string_view otherwise) {
    const std::scoped_lock lock(mutex_);
    if (!holds) verdict_ = otherwise;
  }

  Dims take_pages(int64_t tokens) {
    const int64_t count = (tokens - 1) / paged_.spec().page_size + 1;
    std::unique_lock lock(mutex_);
    if (!freed_.wait_for(lock, 30s, [&] { return std::ssize(free_) >= count; })) {
      throw std::runtime_error("pages have leaked");
    }
    std::ranges::shuffle(free_, random_);
    Dims pages(free_.end() - count, free_.end());
    free_.resize(free_.size() - count);
    return pages;
  }

  void give_back(const Dims& pages) {
    const std::scoped_lock lock(mutex_);
    free_.insert(free_.end(), pages.begin(), pages.end());
    freed_.notify_all();
  }

  /// The reader of an offer that was cancelled or lapsed may still be reading these pages. That
  /// race is the protocol's: such bytes are never confirmed, and `pull` checks that none is kept.
  void prefill(uint64_t request, const Paged::Stretch& stretch) const {
#ifdef __SANITIZE_THREAD__
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
#endif
    paged_.write(request, stretch);
#ifdef __SANITIZE_THREAD__
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
#endif
  }

  std::string offer(uint64_t request, std::istream& line) {
    int64_t tokens = 0;
    int lease_ms = 0;
    bool layerwise = false;
    line >> tokens >> lease_ms >> layerwise;
    const Dims pages = take_pages(tokens);
    if (!layerwise) prefill(request, {pages, 0, tokens});
    const KvOffer made = cache_.offer(pages, tokens, {lease_ms * 1ms, layerwise});
    const auto serve = [=, this] {
      for (int64_t layer = 0; layerwise && layer < paged_.spec().layers; ++layer) {
        prefill(request, {pages, 0, tokens, layer, layer + 1});
        made.announce(layer);
      }
      Status outcome = made.outcome();
      prefill(~request, {pages, 0, tokens});
      give_back(pages);
      return outcome;
    };
    requests_[request] = {[made] { made.cancel(); }, std::async(std::launch::async, serve)};
    return made.ticket();
  }

  std::string pull(uint64_t request, std::istream& line) {
    Paged::Stretch wanted;
    std::string ticket;
    std::getline(line >> wanted.start >> wanted.stop >> std::ws, ticket);
    wanted.pages = take_pages(wanted.stop);
    expect(paged_.is_blank(wanted.pages), "a late byte landed in a free page");
    const KvPull begun = cache_.pull({ticket}, wanted.pages, {wanted.start, wanted.stop});
    const auto check = [=, this] {
      Status outcome = begun.outcome();
      Paged::Stretch arrived = wanted;
      arrived.end_layer = 0;
      while (arrived.end_layer < paged_.spec().layers &&
             begun.layer(arrived.end_layer).outcome().ok())
        ++arrived.end_layer;
      expect(outcome.ok() == (arrived.end_layer == paged_.spec().layers),
             "a layer's event is wrong");
      expect(outcome.ok() == begun.failed_pages().empty(), "a failure names no page");
      expect(paged_.holds(request, arrived), "a layer that arrived is wrong");
      expect(paged_.tally(request, wanted).foreign == 0, "a page holds another request's data");
      paged_.blank(wanted.pages);
      give_back(wanted.pages);
      return outcome;
    };
    requests_[request] = {[begun] { begun.cancel(); }, std::async(std::launch::async, check)};
    decodes_ = true;
    return "ok";
  }

  void audit() {
    const Dims all = take_pages(paged_.spec().pages * paged_.spec().page_size);
    expect(!decodes_ || paged_.is_blank(all), "a late byte landed in a free page");
    give_back(all);
    requests_.clear();
  }

  const Paged paged_;
  const KvCache cache_;
  bool decodes_ = false;
  std::mutex mutex_;
  std::condition_variable freed_;
  Dims free_;
  std::string verdict_ = "ok";
  std::map<uint64_t, Request> requests_;
};

}  // namespace
}  // namespace towline::test

int main(int count, char** words) try {
  using namespace towline::test;
  const towline::Agent agent(child_options({words, static_cast<size_t>(count)}));
  std::unique_ptr<KvNode> node;
  answer_parent(agent.address(), [&](std::istream& line) -> std::string {
    std::string verb;
    line >> verb;
    if (verb != "start") return node->obey(verb, line);
    Paged::Spec spec{.layers = 8, .pages = 48, .head_size = 64};
    line >> spec.layout >> spec.page_size;
    node = std::make_unique<KvNode>(agent, spec);
    return "ok";
  });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "kv_soak_node: " << error.what() << '\n';
  return 1;
}
