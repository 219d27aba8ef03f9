#pragma once

#include <condition_variable>
#include <mutex>
#include <set>

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/backend.hpp>
#include <towline/transport/control/handshake.hpp>

namespace towline {

/// The owner's record of one grant: its tensors, and which sessions have them on loan.
/// Any thread may use it.
class Exposure : public std::enable_shared_from_this<Exposure> {
 public:
  /// A Loan with the rest of what a session needs.
  struct Lent : Loan {
    std::shared_ptr<const Layout> layout;
    Export exported;
  };

  Exposure(GrantId id, std::string name, TensorSet tensors, bool writable);

  GrantId id() const { return id_; }
  const std::string& name() const { return name_; }

  /// Null once withdrawn. The session is a borrower until the loan is destroyed.
  std::shared_ptr<Lent> lend(SessionId session);

  /// Makes no more loans, and lets go of the tensors.
  void withdraw();
  bool withdrawn() const;

  std::set<SessionId> borrowers() const;
  /// False when `timeout` passes with a loan still out.
  bool await_return(std::optional<Duration> timeout);

 private:
  const GrantId id_;
  const std::string name_;
  const bool writable_;
  mutable std::mutex mutex_;
  std::condition_variable returned_;
  std::optional<TensorSet> tensors_;
  std::multiset<SessionId> borrowers_;
};

}  // namespace towline
