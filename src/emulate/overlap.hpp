// Kernels that overlap, by a dependent launch.
//
// They are still run one after another. But a kernel is taken to start as early as it may, and those before it to make
// every access as late as they may. So what a warp touches before it knows of a `griddepcontrol.wait` races with all
// that they have touched.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace hocket::emulate {

class Warp;

// The launches of a stream that may still be running when the next one starts.
class InFlight {
 public:
  void start(const std::string& kernel, bool is_dependent);
  void end();

  // What the running kernel does.
  void access(Warp& warp, uint64_t address, uint64_t size, bool writes);
  void let_next_start(const Warp& warp);  // by `griddepcontrol.launch_dependents`, or as the last of its block to exit

 private:
  class Bytes {
   public:
    void add(uint64_t begin, uint64_t end);
    bool meets(uint64_t begin, uint64_t end) const;

   private:
    std::map<uint64_t, uint64_t> ends_;  // of runs that do not touch, by their beginnings
  };

  struct Footprint {
    std::string kernel;
    Bytes read;
    Bytes written;
  };

  std::vector<Footprint> earlier_;
  Footprint running_;
  bool outlasts_earlier_ = false;  // some block lets the next kernel start only after a wait
};

}  // namespace hocket::emulate
