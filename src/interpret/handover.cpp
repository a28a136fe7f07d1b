#include "interpret/handover.hpp"

#include <fmt/format.h>

#include <algorithm>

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

Channel::Channel(const Op& channel, const std::vector<const Op*>& readers) : op_(&channel) {
  for (const Op* role : readers) readers_.try_emplace(role);
}

bool Channel::can_put() const { return std::ssize(full_) < op_->attributes.integer("depth"); }
bool Channel::can_get(const Op* role) const { return readers_.at(role).taken < dropped_ + std::ssize(full_); }

void Channel::put(std::vector<Elements> values) { full_.push_back(std::move(values)); }

std::vector<Datum> Channel::get(const Op* role, const Op& get) {
  Reader& reader = readers_.at(role);
  const std::vector<Elements>& slot = full_[reader.taken++ - dropped_];
  const auto& loan = reader.loans.emplace_back(std::make_shared<Loan>(Loan{.get = &get}));
  std::vector<Datum> values;
  for (int i = 0; i < get.results.size(); ++i) {
    const bool is_copied = get.results[i]->shape().empty();
    values.push_back({.elements = slot[i], .loan = is_copied ? nullptr : loan});
  }
  return values;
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
  reader->second.loans.pop_front();

  const auto has_returned_oldest = [&](const auto& entry) {
    return entry.second.taken - std::ssize(entry.second.loans) > dropped_;
  };
  if (!std::ranges::all_of(readers_, has_returned_oldest)) return;
  full_.pop_front();
  ++dropped_;
}

std::string Channel::name() const {
  const std::string& given = op_->result()->name;
  return given.empty() ? "the channel at " + op_->location.brief() : fmt::format("channel `{}`", given);
}

}  // namespace hocket::interpreter
