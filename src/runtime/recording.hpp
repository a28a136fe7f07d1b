// A launch with probes in it. The GPU and the emulator differ only in where the probes' memory lies.
#pragma once

#include "compile/nvrtc.hpp"
#include "profile/tracks.hpp"
#include "runtime/executable.hpp"

namespace hocket {

struct Recording {
  std::string kernel;
  std::string gpu;  // its name, or empty for the emulator
  std::vector<ProbeSite> sites;
  std::vector<Track> tracks;
  Resources resources;  // of the binary with its probes
};

// A recording waits for its kernel, which a stream that is being captured into a graph cannot do.
bool can_record(const Executor& executor, Stream stream);

// Compiles the kernel with probes, runs it in place of an ordinary launch, and waits for it. Each track keeps its first
// `events` spans, at least one. The executor is a GPU or the emulator.
Recording record(Kernel kernel, Arguments& arguments, Executor executor, const Launch& launch, int events,
                 std::optional<double> timeout);

}  // namespace hocket
