// Bounds the time of work that cannot be interrupted, by doing it in a forked copy of this process.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace hocket {

using Deadline = std::chrono::steady_clock::time_point;

// None if there is no limit.
std::optional<Deadline> deadline_after(std::optional<double> seconds);

// Gives what `work` returned, or nothing if the deadline came first; the child is then killed. A child that dies or
// throws gives part of its result at most. `work` must need no lock that another thread may hold.
std::optional<std::string> run_in_child(const std::function<std::string()>& work, Deadline deadline);

}  // namespace hocket
