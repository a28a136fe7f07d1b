// The launches of one call of a function, made again on other memory.
//
// A call's sources are the arrays that it was given, and then those that it allocated. Each array of a launch lies at
// some offset into a source. So a call whose sources are laid out alike differs from this one only in some addresses.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "runtime/executable.hpp"

namespace hocket {

// Adds all that a script assumes of the arrays that a call is given, but for their dtypes: their devices, shapes,
// strides and alignments, and how far apart those are that share memory.
void add_layouts(Key& key, std::span<const Array> given);

class Script {
 public:
  struct Step {
    const Executable* executable = nullptr;  // must outlive the script
    Arguments arguments;
    Launch launch;
  };

  // Null if a launch takes memory outside the sources, or if a given array goes to no launch: it can only have served
  // as a number, and the next may hold another.
  static std::unique_ptr<const Script> make(std::vector<Step> steps, std::span<const Array> given,
                                            std::span<const Array> allocated);

  ~Script() { delete spare_.load(); }

  // Threads may do this at once. The given arrays have the key of the first call's, and the others are new.
  void play(std::span<const Array> sources) const;

  [[nodiscard]] const std::set<std::size_t>& written() const { return written_; }  // of the given arrays

 private:
  struct Place {
    std::size_t argument = 0;
    std::size_t item = 0;  // of a list
    std::size_t source = 0;
    std::uint64_t offset = 0;
  };

  // What a play changes of a step. The next play starts from there.
  struct Played {
    Arguments arguments;
    TensorMaps maps;
  };

  std::vector<Step> steps_;
  std::set<std::size_t> written_;
  std::vector<std::vector<Place>> places_;  // for each step
  // Taken while in use, since another thread or a signal's handler may play the script too.
  mutable std::atomic<std::vector<Played>*> spare_ = nullptr;
};

}  // namespace hocket
