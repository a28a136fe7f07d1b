#include "compile/review.hpp"

#include <fmt/format.h>

#include <future>

#include "ir/rewrite.hpp"

namespace hocket {

Review::Review(const Kernel& source) : is_users_(!all_ops(*source.body, Opcode::Role).empty()) {}

bool Review::accepts(const Kernel& machine, bool has_simpler, const std::function<void(bool is_proved)>& build) {
  std::future<Verdict> proof = std::async([&] { return check(machine); });  // or afterwards, if no thread can start
  std::packaged_task on_trust([&] { build(true); });  // whose error counts only if the trust was right
  if (!is_users_) on_trust();
  verdict = proof.get();
  if (!is_proved() && !tolerates(machine, has_simpler)) return false;
  if (is_proved() && !is_users_) {
    on_trust.get_future().get();
  } else {
    build(is_proved());
  }
  return true;
}

bool Review::tolerates(const Kernel& machine, bool has_simpler) {
  const Location& location = verdict.location.known() ? verdict.location : machine.location;
  const std::string help = is_users_ ? verdict.help : "the schedule is Hocket's own, so please report this kernel";
  const bool retreats = has_simpler && !is_users_;
  if (verdict.kind == Verdict::Kind::Refuted && !retreats)
    throw Error(ErrorKind::Protocol, location, verdict.message, help);
  warnings.push_back(fmt::format("{}: the protocol of {} is not proved, so {}: {}{}", location.brief(), machine.name,
                                 retreats ? "it gets a simpler schedule" : "its waits are bounded", verdict.message,
                                 help.empty() ? "" : "\nhelp: " + help));
  return !retreats;
}

}  // namespace hocket
