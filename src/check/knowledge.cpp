#include "check/knowledge.hpp"

#include <algorithm>
#include <map>

namespace hocket::checker {

Chart::Chart(const Protocol& protocol) : protocol(protocol), queues_(protocol.warps) {
  first_barrier_ = warp(protocol.warps, View::All);
  holders = arrived(protocol.barriers);
  bool has_tensor_memory = std::ranges::count(protocol.rings, Ring::Kind::Columns, &Ring::kind) > 0;
  for (const Team& team : protocol.teams) {
    for (const Step& step : team.steps) {
      has_tensor_memory |= step.action >= Action::FenceBefore && step.action <= Action::Free;
      if (step.queue == Queue::None) continue;
      has_tensor_memory |= step.queue >= Queue::TensorLoads;
      for (const Step::Part& part : step.parts) {
        if (step.queue == Queue::Pipeline && std::ranges::count(committers, part.warp) == 0)
          committers.push_back(part.warp);
        int& ages = queues_[part.warp][static_cast<int>(step.queue)].count;
        ages = std::max(ages, step.action == Action::Drain ? static_cast<int>(step.amount) + 2 : 1);
      }
    }
  }
  for (auto& queues : queues_) {
    for (Extent& span : queues) span.first = std::exchange(holders, holders + span.count);
  }
  if (has_tensor_memory) {
    first_tensor_unit_ = std::exchange(holders, holders + first_barrier_);
    words = 1;
    for (int block = 0; block < protocol.blocks; ++block) inits.push_back(allocation(block));
  }
  for (const Ring& ring : protocol.rings) {
    const int deeds = ring.holds_data() ? static_cast<int>(ring.accesses.size())
                                        : kFirstWait + protocol.warps + static_cast<int>(committers.size());
    rings_.push_back({words, (deeds + kDeedsInWord - 1) / kDeedsInWord});
    words += ring.slots * rings_.back().count;
    for (int slot = 0; slot < ring.slots && ring.kind == Ring::Kind::Mbarriers; ++slot)
      inits.push_back(deed(static_cast<int>(rings_.size()) - 1, slot, kInit));
  }
}

int Chart::commit_of(int warp) const {
  return kFirstWait + protocol.warps + static_cast<int>(std::ranges::find(committers, warp) - committers.begin());
}

Knowledge::Knowledge(const Chart& chart) : chart_(&chart), bits_(std::size_t{1} * chart.holders * chart.words) {
  for (const Deed& init : chart.inits) begin(init.word, init.first() | init.second());
}

void Knowledge::begin(int word, Word bits) {
  Word* column = bits_.data() + word;
  for (int holder = 0; holder < chart_->holders; ++holder) column[holder * chart_->words] |= bits;
}

void Knowledge::end_phase(Deed phase) {
  const Word first = phase.first();
  const Word second = phase.second();
  Word* column = bits_.data() + phase.word;
  for (int holder = 0; holder < chart_->holders; ++holder) {
    Word& bits = column[holder * chart_->words];
    bits = (bits & ~second) | ((bits & first) << 1) | first;
  }
}

void Knowledge::learn(int to, int from) {
  Word* learner = &at(to, 0);
  const Word* teacher = &at(from, 0);
  for (int word = 0; word < chart_->words; ++word) learner[word] &= teacher[word];
}

template <class Visit>
void Knowledge::for_words_of(Ring::Kind kind, const Visit& visit) const {
  for (int number = 0; number < std::ssize(chart_->protocol.rings); ++number) {
    const Ring& ring = chart_->protocol.rings[number];
    if (ring.kind != kind) continue;
    for (int word = chart_->deed(number, 0, 0).word, end = chart_->deed(number, ring.slots, 0).word; word < end; ++word)
      visit(word);
  }
}

void Knowledge::learn_of_barriers(int to, int from) {
  for (const Ring::Kind kind : {Ring::Kind::Mbarriers, Ring::Kind::Named})
    for_words_of(kind, [&](int word) { at(to, word) &= at(from, word); });
}

void Knowledge::learn_of_published(int to, int from) {
  for (const Deed& init : chart_->inits) at(to, init.word) &= ~init.first() | (at(from, init.word) >> 1);
}

void Knowledge::publish(int holder) {
  for (const Deed& init : chart_->inits) at(holder, init.word) &= ~init.second() | (at(holder, init.word) << 1);
}

void Knowledge::copy(int to, int from) { std::copy_n(&at(from, 0), chart_->words, &at(to, 0)); }

void Knowledge::fence(Ring::Kind kind, int to, int from) {
  for_words_of(kind, [&](int word) { at(to, word) &= kFirstBits | (at(from, word) << 1); });
}

void Knowledge::learn_of_fenced(int to, int from) {
  for_words_of(Ring::Kind::Columns, [&](int word) { at(to, word) &= ~kFirstBits | (at(from, word) >> 1); });
}

void Knowledge::turn(std::span<const int> turns) {
  std::map<int, std::vector<int>> wheels;  // the rings of those that turn
  for (int number = 0; number < std::ssize(chart_->protocol.rings); ++number) {
    if (const int wheel = chart_->protocol.rings[number].wheel; turns[wheel] != 0) wheels[wheel].push_back(number);
  }
  for (const auto& [wheel, rings] : wheels) {
    const bool is_folded = chart_->protocol.rings[rings[0]].far >= 0;
    for (int step = 0; step < (is_folded ? turns[wheel] : 1); ++step) {
      if (is_folded) pass_far_slot(rings);
      for (const int ring : rings) rotate(ring, is_folded ? 1 : turns[wheel]);
    }
  }
}

// Before a turn by one, which brings the far slot near, and takes the slot after it to its place. That one stands for
// both from then on, and the two know nothing of each other.
void Knowledge::pass_far_slot(const std::vector<int>& rings) {
  std::vector<std::pair<int, int>> words;  // of the far slot, and of the next
  std::vector<std::pair<int, int>> holders;
  for (const int number : rings) {
    const Ring& ring = chart_->protocol.rings[number];
    const int next = (ring.far + 1) % ring.slots;
    const auto word = [&](int slot) { return chart_->deed(number, slot, 0).word; };
    for (int i = 0; i < word(1) - word(0); ++i) words.emplace_back(word(ring.far) + i, word(next) + i);
    if (ring.holds_data()) continue;
    holders.emplace_back(chart_->arrived(ring.first_barrier + ring.far), chart_->arrived(ring.first_barrier + next));
    holders.emplace_back(chart_->released(ring.first_barrier + ring.far), chart_->released(ring.first_barrier + next));
  }
  const auto set_between = [&](Word bits) {
    for (const auto& [far_holder, next_holder] : holders) {
      for (const auto& [far_word, next_word] : words) at(far_holder, next_word) = at(next_holder, far_word) = bits;
    }
  };
  set_between(0);
  for (int holder = 0; holder < chart_->holders; ++holder) {
    for (const auto& [far, next] : words) at(holder, next) |= at(holder, far);
  }
  for (int word = 0; word < chart_->words; ++word) {
    for (const auto& [far, next] : holders) at(next, word) |= at(far, word);
  }
  set_between(~Word{0});
}

void Knowledge::rotate(int number, int by) {
  const Ring& ring = chart_->protocol.rings[number];
  const auto column = [&](int slot) { return chart_->deed(number, slot, 0).word; };
  const std::array<int, 3> columns{column(0), column(by), column(ring.slots)};
  for (int holder = 0; holder < chart_->holders; ++holder) {
    Word* row = &at(holder, 0);
    std::rotate(row + columns[0], row + columns[1], row + columns[2]);
  }
  if (ring.holds_data()) return;
  const auto row = [&](int slot) {
    return bits_.data() + (chart_->arrived(ring.first_barrier + slot) * chart_->words);
  };
  std::rotate(row(0), row(by), row(ring.slots));
}

bool Knowledge::unite(const Knowledge& other) {
  Word* mine = bits_.data();
  const Word* theirs = other.bits_.data();
  Word news = 0;
  for (std::size_t i = 0, size = bits_.size(); i < size; ++i) {
    news |= theirs[i] & ~mine[i];
    mine[i] |= theirs[i];
  }
  return news != 0;
}

}  // namespace hocket::checker
