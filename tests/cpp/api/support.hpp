// Runs small kernels on vectors.
#pragma once

#include <gtest/gtest.h>

#include <hocket/hocket.hpp>

namespace ct = hocket;

using Integers = std::vector<std::int32_t>;
using Floats = std::vector<float>;

template <class T>
ct::ArrayRef array_over(std::vector<T>& elements, ct::Shape shape = {}) {
  if (shape.empty()) shape = {std::ssize(elements)};
  return ct::host_array(elements.data(), std::same_as<T, float> ? ct::float32 : ct::int32, shape);
}

// The elements of the tile that `compute` makes of a run-time integer.
template <class T = std::int32_t>
std::vector<T> evaluate(const std::function<ct::Tile(ct::Tile)>& compute, int n = 0) {
  std::vector<T> result(64);
  std::size_t size = 0;
  const auto kernel = ct::kernel("evaluate", [&](ct::Array out, ct::Scalar<int> argument) {
    const ct::Tile flat = compute(argument).reshape({-1});
    size = flat.shape()[0];
    ct::store(out, {0}, flat.astype(out.dtype()));
  });
  ct::interpret({1}, kernel, {array_over(result), n});
  result.resize(size);
  return result;
}

template <class Error>
Error error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "nothing was thrown";
  return Error("");
}

// What a kernel with this body throws. It is given an array of 64 floats, and a run-time 3.
template <class Error>
Error error_in(const std::function<void(ct::Array, ct::Tile)>& body) {
  Floats elements(64);
  const auto kernel = ct::kernel("faulty", [&](ct::Array x, ct::Scalar<int> n) { body(x, n); });
  return error_of<Error>([&] { ct::interpret({1}, kernel, {array_over(elements), 3}); });
}

inline testing::AssertionResult says(const std::exception& error, std::string_view words) {
  if (std::string_view(error.what()).find(words) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << error.what();
}
