#include "interpret/handover.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ir/rewrite.hpp"

namespace hocket::interpreter {

void Products::note_read(const Op& product, std::shared_ptr<Loan> loan) {
  reads_.push_back({started_, &product, std::move(loan)});
}

void Products::complete(std::int64_t count) {
  while (!reads_.empty() && reads_.front().number <= count) reads_.pop_front();
}

const Op* Products::reader_of(const Loan& loan) const {
  for (const Read& read : reads_) {
    if (read.loan.get() == &loan) return read.product;
  }
  return nullptr;
}

Channel::Channel(const Op& channel) : op_(&channel) {
  for (const Op& op : channel.parent->ops) {
    const auto has = [&](Opcode opcode) {
      return contains(op, [&](const Op& inner) { return inner.is(opcode) && inner.operands[0] == channel.result(); });
    };
    if (has(Opcode::Get) || has(Opcode::Skip)) readers_[op.is(Opcode::Role) ? &op : nullptr].skips |= has(Opcode::Skip);
  }
}

bool Channel::can_put() const { return std::ssize(full_) < op_->attributes.integer("depth"); }
bool Channel::can_get(const Op* role) const { return readers_.at(role).taken < dropped_ + std::ssize(full_); }

void Channel::put(std::vector<Elements> values) {
  const auto sharers = std::ranges::count_if(readers_, [](const auto& entry) { return entry.second.skips; });
  full_.push_back({std::move(values), std::ssize(readers_) - std::max<std::int64_t>(sharers - 1, 0)});
}

std::vector<Datum> Channel::get(const Op* role, const Op& get) {
  Reader& reader = readers_.at(role);
  const std::int64_t number = reader.taken++ - dropped_;
  if (reader.skips && (number < 0 || std::exchange(full_[number].is_claimed, true))) {
    throw Error(ErrorKind::Protocol, get.location, fmt::format("another role has got this slot of {}", name()),
                "of the roles that skip, exactly one gets each slot");
  }
  const std::vector<Elements>& slot = full_[number].values;
  const auto& loan = reader.loans.emplace_back(std::make_shared<Loan>(Loan{.get = &get}));
  std::vector<Datum> values;
  for (int i = 0; i < get.results.size(); ++i) {
    const bool is_copied = get.results[i]->shape().empty();
    values.push_back({.elements = slot[i], .loan = is_copied ? nullptr : loan});
  }
  return values;
}

void Channel::skip(const Op* role, const Op& skip) {
  Reader& reader = readers_.at(role);
  if (!reader.loans.empty()) {
    throw Error(ErrorKind::Protocol, skip.location,
                fmt::format("this skips a slot of {} while that of the get() at {} is borrowed", name(),
                            reader.loans.front()->get->location.brief()),
                "call consumed() first");
  }
  ++reader.taken;
}

void Channel::consumed(const Op* role, const Op& consumed, const Products& products) {
  const auto reader = readers_.find(role);
  if (reader == readers_.end() || reader->second.loans.empty()) {
    throw Error(ErrorKind::Protocol, consumed.location,
                fmt::format("this returns a slot of {}, but none is borrowed", name()),
                "each consumed() needs a get() before it, in the same role");
  }
  Loan& loan = *reader->second.loans.front();
  if (const Op* product = products.reader_of(loan)) {
    throw Error(ErrorKind::Protocol, consumed.location,
                fmt::format("this returns a slot of {} while the product at {} may still be reading it", name(),
                            product->location.brief()),
                "wait for the product first");
  }
  loan.consumed = &consumed;
  --full_[reader->second.taken - std::ssize(reader->second.loans) - dropped_].returns_left;
  reader->second.loans.pop_front();
  for (; !full_.empty() && full_.front().returns_left == 0; ++dropped_) full_.pop_front();
}

std::string Channel::name() const {
  const std::string& given = op_->result()->name;
  return given.empty() ? "the channel at " + op_->location.brief() : fmt::format("channel `{}`", given);
}

}  // namespace hocket::interpreter
