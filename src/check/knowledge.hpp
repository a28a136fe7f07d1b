// Who may not yet know that what is over, as a matrix of bits.
//
// A column is the latest instance of a *deed*: an access to one slot, a barrier's initialization, the end
// of its phase, or a warp's wait on it. A row is a *holder* of knowledge. A deed sets its bit in every row, and then
// clears it in those that learn of it first. Knowledge flows by `to &= from`. Where paths join, ignorance is united.
// These are vector clocks that keep only "up to date or not", which is all that a conflict asks, and so they stay
// finite.
//
//   holder                    knows
//   a warp, in three views    what all its lanes know, what lane 0 knows, and what any lane knows
//   a barrier, twice          what its arrivals have brought, and what they had brought when its last phase ended
//   a queue, for each age     the work that a wait which leaves so many groups pending will have seen end
//   a warp's tcgen05, thrice  the accesses to tensor memory that its next ones will follow
//
// Each deed has a second bit beside it. For a write, an initialization or any access to tensor memory it says "and no
// fence has followed", and for the end of a phase it stands for the phase before.
//
// So an access to tensor memory is handed on in three moves. A wait makes it known to its own warp's tcgen05. The fence
// before a signal clears the second bit of what that knows. The fence after a wait tells the other warp's tcgen05 of
// what has come with its second bit clear.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "check/protocol.hpp"

namespace hocket::checker {

using Word = std::uint64_t;
inline constexpr Word kFirstBits = 0x5555'5555'5555'5555;
inline constexpr int kDeedsInWord = 32;

enum class View : std::uint8_t { All, Leader, Any };

struct Deed {
  [[nodiscard]] Word first() const { return Word{1} << bit; }
  [[nodiscard]] Word second() const { return Word{2} << bit; }

  int word = 0;
  int bit = 0;
};

// Where each holder and deed lies in the matrix.
class Chart {
 public:
  explicit Chart(const Protocol& protocol);

  static int warp(int warp, View view) { return (3 * warp) + static_cast<int>(view); }
  [[nodiscard]] int tensor_unit(int warps_view) const { return first_tensor_unit_ + warps_view; }
  [[nodiscard]] int arrived(int barrier) const { return first_barrier_ + (2 * barrier); }
  [[nodiscard]] int released(int barrier) const { return arrived(barrier) + 1; }
  // Age 0 is all that was started, and age n + 1 what is older than the last n groups.
  [[nodiscard]] int queue(int warp, Queue queue, int age) const {
    return queues_[warp][static_cast<int>(queue)].first + age;
  }
  [[nodiscard]] int ages(int warp, Queue queue) const { return queues_[warp][static_cast<int>(queue)].count; }

  // A buffer's deeds are its accesses. A barrier's are these, with a wait for each warp. A warp of another block
  // cannot wait there, and its deed is an arrival.
  static constexpr int kPhase = 0;
  static constexpr int kInit = 1;
  static constexpr int kFirstWait = 2;
  [[nodiscard]] Deed deed(int ring, int slot, int number) const {
    return {rings_[ring].first + (slot * rings_[ring].count) + (number / kDeedsInWord), 2 * (number % kDeedsInWord)};
  }

  // After the waits come the arrivals of the warps that commit their pipelines.
  [[nodiscard]] int commit_of(int warp) const;
  [[nodiscard]] Deed allocation(int block) const { return {0, 2 * block}; }

  const Protocol& protocol;
  std::vector<int> committers;
  int holders = 0;
  int words = 0;
  std::vector<Deed> inits;  // of every mbarrier, and the allocations

 private:
  struct Extent {
    int first = 0;
    int count = 0;
  };

  int first_barrier_ = 0;
  int first_tensor_unit_ = 0;
  std::vector<std::array<Extent, kQueues>> queues_;
  std::vector<Extent> rings_;
};

class Knowledge {
 public:
  explicit Knowledge(const Chart& chart);  // at the start, when no barrier is initialized

  [[nodiscard]] Word& at(int holder, int word) { return bits_[(holder * chart_->words) + word]; }

  void begin(int word, Word bits);  // nobody knows of these
  void end_phase(Deed phase);       // the latest becomes the one before, and nobody knows of the new one
  void learn(int to, int from);
  void learn_of_barriers(int to, int from);
  void learn_of_published(int to, int from);  // initializations
  void publish(int holder);                   // those that it knows of
  void copy(int to, int from);
  void fence(Ring::Kind kind, int to, int from);  // what `from` knows of such rings is fenced for `to`
  void learn_of_fenced(int to, int from);         // accesses to tensor memory

  void turn(std::span<const int> turns);
  bool unite(const Knowledge& other);  // returns whether this changed

 private:
  void pass_far_slot(const std::vector<int>& rings);  // of one wheel
  void rotate(int ring, int by);
  template <class Visit>
  void for_words_of(Ring::Kind kind, const Visit& visit) const;

  const Chart* chart_;
  std::vector<Word> bits_;
};

}  // namespace hocket::checker
