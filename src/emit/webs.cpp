#include "emit/webs.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "emit/tile_ptx.hpp"
#include "ir/access.hpp"

namespace hocket {
namespace {

bool passes_on(const Op& op) { return op.is(Opcode::Pin) || op.is(Opcode::Wgmma); }

bool may_be_in_flight(const Value* value, std::set<const Value*>& seen) {
  if (!seen.insert(value).second) return false;
  return value->made_by(Opcode::Wgmma) != nullptr ||
         std::ranges::any_of(incoming(value), [&](const Value* source) { return may_be_in_flight(source, seen); });
}

// Follows the kernel as the emitter will print it, and knows at each point which member each web's registers hold.
class WebFinder {
 public:
  WebFinder(Region& body, const Expressions& expressions) : expressions_(expressions) {
    for (Op* op : all_ops(body)) {
      for (int i = 0; i < op->results.size(); ++i) {
        if (!has_whole_cells(op->results[i]->type) || predecessors(op->results[i]).empty()) continue;
        add(op->results[i]);
        if (Loop::matches(*op)) add(Loop(*op).argument(i));
      }
    }
    for (const auto& [value, web] : webs_) {
      for (const Value* source : predecessors(value)) {
        if (webs_.contains(source)) merge(web, webs_.at(source));
      }
      if (value->op != nullptr && Loop::matches(*value->op))
        merge(web, webs_.at(Loop(*value->op).argument(value->index)));
    }
    Holders holders;
    walk(body, holders);
  }

  [[nodiscard]] std::vector<Values> sound_webs() const {
    std::vector<Values> webs;
    for (std::size_t web = 0; web < members_.size(); ++web) {
      if (!members_[web].empty() && !broken_.contains(web)) webs.push_back(members_[web]);
    }
    return webs;
  }

 private:
  using Holders = std::map<std::size_t, const Value*>;

  void add(Value* value) {
    webs_[value] = members_.size();
    members_.push_back({value});
  }

  // The earliest member stays first, so that the text does not depend on the order of merges.
  void merge(std::size_t one, std::size_t other) {
    if (one == other) return;
    for (Value* value : std::exchange(members_[std::max(one, other)], {}))
      webs_.at(members_[std::min(one, other)].emplace_back(value)) = std::min(one, other);
  }

  void walk(const Region& region, Holders& holders) {
    for (const Op& op : region.ops) {
      if (op.results.size() == 1 && expressions_.is_written_out(op.result())) continue;
      for (int i = 0; i < std::ssize(op.operands); ++i) {
        const Value* next = successor(op, i);
        if (webs_.contains(next)) {
          put(op.operands[i], Loop::matches(*next->op) ? Loop(*next->op).argument(next->index) : next, holders);
        } else {
          read(op.operands[i], holders);
        }
      }
      if (repeats(op)) {
        walk_loop(op, holders);
      } else if (!op.regions.empty()) {
        Holders otherwise = holders;
        walk(*op.regions[0], holders);
        if (op.is(Opcode::If)) walk(*op.regions[1], otherwise);
        keep_common(holders, otherwise);
      }
    }
  }

  void walk_loop(const Op& op, Holders& holders) {
    for (Holders after; true;) {
      walk(op.body(), after = holders);
      if (!keep_common(holders, after)) break;
    }
    for (const Value* result : op.results.all()) {
      if (webs_.contains(result)) holders[webs_.at(result)] = result;
    }
  }

  // Whether anything had to go.
  static bool keep_common(Holders& holders, const Holders& others) {
    return std::erase_if(holders, [&](const auto& held) {
             return !others.contains(held.first) || others.at(held.first) != held.second;
           }) > 0;
  }

  void expect(const Value* member, const Holders& holders) {
    const auto held = holders.find(webs_.at(member));
    if (held == holders.end() || held->second != member) broken_.insert(webs_.at(member));
  }

  void read(const Value* value, const Holders& holders) {
    for (const Value* source : expressions_.sources(value)) {
      if (!webs_.contains(source)) continue;
      expect(source, holders);
      if (std::set<const Value*> seen; may_be_in_flight(source, seen)) broken_.insert(webs_.at(source));
    }
  }

  void put(const Value* value, const Value* member, Holders& holders) {
    const std::size_t web = webs_.at(member);
    if (webs_.contains(value)) {
      expect(value, holders);
    } else {
      read(value, holders);
      if (rearranges(value, web)) broken_.insert(web);
    }
    holders[web] = member;
  }

  // Whether an element of it may need another element of the web, which may then have been overwritten.
  [[nodiscard]] bool rearranges(const Value* value, std::size_t web, bool has_moved = false) const {
    if (!expressions_.is_written_out(value)) return has_moved && webs_.contains(value) && webs_.at(value) == web;
    return std::ranges::any_of(value->op->operands, [&](const Value* operand) {
      return rearranges(operand, web, has_moved || !value->op->has(kElementwise));
    });
  }

  const Expressions& expressions_;
  std::unordered_map<const Value*, std::size_t> webs_;
  std::vector<Values> members_;
  std::set<std::size_t> broken_;
};

bool follow_loop(const Loop& loop, int carried, const Uses& uses, Values& chain);

// Adds the values that take each other's place after the last one, as long as nothing else reads them.
void follow_sum(const Uses& uses, Values& chain) {
  while (uses.of(chain.back()).size() == 1) {
    const auto [user, operand] = uses.of(chain.back())[0];
    if (user->parent != chain.back()->scope()) return;
    if (user->is(Opcode::Pin) || (user->is(Opcode::Wgmma) && operand == 0)) {
      chain.push_back(user->result());
    } else if (!Loop::matches(*user) || !follow_loop(Loop(*user), operand - Loop(*user).first_initial(), uses, chain)) {
      return;
    }
  }
}

// Adds those of a loop and its result, if they come round.
bool follow_loop(const Loop& loop, int carried, const Uses& uses, Values& chain) {
  Values inside{loop.argument(carried)};
  follow_sum(uses, inside);
  if (inside.back() != loop.next(carried) || uses.of(inside.back()).size() != 1) return false;
  chain.insert(chain.end(), inside.begin(), inside.end());
  chain.push_back(loop.op.results[carried]);
  return true;
}

// Whether it is certain that no product is still writing it.
bool is_finished(const Value* sum) {
  return sum->op != nullptr && sum->op->regions.empty() && !sum->op->is(Opcode::Wgmma);
}

}  // namespace

Values predecessors(const Value* value) {
  return value->op != nullptr && passes_on(*value->op) ? Values{value->op->operands[0]} : incoming(value);
}

const Value* successor(const Op& op, int operand) {
  if (passes_on(op)) return operand == 0 ? op.result() : nullptr;
  return destination({&*op.position, operand});
}

std::vector<Values> webs_in(Region& body, const Expressions& expressions) {
  return WebFinder(body, expressions).sound_webs();
}

std::vector<Values> carried_sums_in(Region& body) {
  const Uses uses(body);
  std::vector<Values> chains;
  std::set<const Value*> taken;
  for (Op* op : all_ops(body)) {
    for (int i = 0; Loop::matches(*op) && i < op->results.size(); ++i) {
      const Loop loop(*op);
      Values chain;
      const bool may_start = op->results[i]->type.rank() > 0 && is_finished(loop.initial(i));
      if (!may_start || taken.contains(loop.argument(i)) || !follow_loop(loop, i, uses, chain)) continue;
      follow_sum(uses, chain);
      const Value* last = chain.back() == op->results[i] ? loop.next(i) : chain.back();
      if (last->made_by(Opcode::Pin) == nullptr || !has_product(chain)) continue;
      taken.insert(chain.begin(), chain.end());
      chains.push_back(std::move(chain));
    }
  }
  return chains;
}

bool has_product(const Values& web) {
  return std::ranges::any_of(web, [](const Value* value) { return value->made_by(Opcode::Wgmma) != nullptr; });
}

}  // namespace hocket
