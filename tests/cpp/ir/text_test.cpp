#include "ir/text.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "ir/inserter.hpp"
#include "ir/verify.hpp"

namespace hocket {
namespace {

std::string syntax_error_of(std::string_view text) {
  try {
    parse(text);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind, ErrorKind::Syntax);
    return std::to_string(error.location.line) + ":" + std::to_string(error.location.column) + ": " + error.message;
  }
  return "no error";
}

std::string in_kernel(const std::string& body) { return "tile kernel k(%n: i32) {\n" + body + "\n}\n"; }

constexpr std::string_view kEverything =
    R"(temporal kernel "my kernel"(%x: pointer<f32> {alias = 0, array = "x"}, %größe: i32 {nonnegative}) {occupancy = 2} {
  %0 = constant {value = 0} : i32
  %1 = constant {value = 1} : bool
  %"a.b" = constant {value = -1.5} : f32
  %ring = channel {depth = 2} : channel
  role {name = "load", warps = 4} {
    %2 = view %x, %0, %größe, %größe : view<f32>
    %t = for %0, %größe, %größe, %"a.b" : f32 (%k: i32, %t.1: f32) {
      %t.2 = load_async %2, %k, %1, %t.1 {axes = [0], in_bounds, latency = 1} : future<f32[8]>
      put %ring, %t.2
      yield %t.1
    }
    if %1 {
      print %t {format = "\"%f\"\\\x09 // \n"}
    }
    %"a.b".1 = if %1 : i32 {
      yield %0
    } else {
      yield %größe
    }
  }
}
)";

TEST(Text, PrintsWhatItParsed) {
  const Kernel kernel = parse(kEverything);
  verify(kernel);
  EXPECT_EQ(print(kernel), kEverything);
  EXPECT_EQ(kernel.name, "my kernel");
  EXPECT_EQ(kernel.body->arguments[1]->name, "größe");
  EXPECT_TRUE(kernel.promises[1].has("nonnegative"));
}

TEST(Text, IgnoresCommentsCarriageReturnsAndAByteOrderMark) {
  std::string saved = "\xef\xbb\xbf// heading\r\n\r\n";
  for (const char c : kEverything) saved += c == '\n' ? "\t// note\r\n" : std::string(1, c);
  EXPECT_EQ(print(parse(saved)), kEverything);
}

TEST(Text, TakesConstantsInPlaceAndInfersElementwiseTypes) {
  EXPECT_EQ(print(parse(in_kernel("%p = lt f16[4](0.1), f16(2)"))), R"(tile kernel k(%n: i32) {
  %0 = constant {value = 0.0999755859375} : f16
  %1 = broadcast %0 : f16[4]
  %2 = constant {value = 2.0} : f16
  %p = lt %1, %2 : bool[4]
}
)");
}

TEST(Text, KeepsLocations) {
  const Kernel kernel = parse(in_kernel("launch_next_grid at \"a b.py\":3:4 from \"c.py\":5:6\n  launch_next_grid"));
  const Kernel again = parse(print(kernel, true));
  const Location& given = again.body->ops.front().location;
  EXPECT_EQ(given.brief(), "a b.py:3");
  EXPECT_EQ(given.column, 4);
  EXPECT_EQ(given.caller->brief(), "c.py:5");
  EXPECT_EQ(std::next(again.body->ops.begin())->location.brief(), "<ir>:3");
}

TEST(Text, KeepsEveryBitOfRealsIntegersStringsAndNames) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    constexpr std::uint64_t kExponent = 0x7ff0'0000'0000'0000;
    const std::uint64_t bits = trial % 5 == 0 ? random() << 52 : random();
    std::string bytes(random() % 6, ' ');
    for (char& c : bytes) c = static_cast<char>(random());
    Kernel kernel;
    kernel.name = bytes;
    kernel.attributes = {{"real", std::bit_cast<double>(bits)},
                         {"not_finite", std::bit_cast<double>(bits | kExponent)},
                         {"subnormal", std::bit_cast<double>(bits & ~kExponent)},
                         {"integers", Ints{static_cast<std::int64_t>(bits), INT64_MIN}},
                         {"text", bytes}};
    kernel.add_parameter(Type::tile(DType::E4M3, {2}).with(Kind::Slot), bytes);
    kernel.add_parameter(Type::of(Kind::Cursor), bytes);
    const Kernel again = parse(print(kernel));
    ASSERT_TRUE(again.attributes == kernel.attributes) << print(kernel);
    ASSERT_EQ(again.name, bytes);
    ASSERT_EQ(again.body->arguments[1]->name, bytes);
    ASSERT_EQ(types_of(again.body->arguments.all()), types_of(kernel.body->arguments.all()));
  }
}

TEST(Text, ErrorsNameThePlaceAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"%a = frob %n", "2:6: expected the name of an op, but found `frob`"},
      {"%a = neg %m", "2:10: %m is not defined here"},
      {"if bool(1) {\n%a = neg %n\n}\n%b = neg %a", "5:10: %a is not defined here"},
      {"%n = neg %n", "2:1: %n is already defined"},
      {"%a = iota", "2:1: this names 1 results, but has types for 0"},
      {"%a = iota : i33[4]", "2:13: expected a type, but found `i33[4]`"},
      {"%a = iota : i32[4.5]", "2:17: expected an integer, but found `4.5]`"},
      {"%a = neg n", "2:10: expected a value, but found `n`"},
      {"%a = neg %n %n", "2:13: expected the end of the line, but found `%n`"},
      {"%a = bid {axis = 0, axis = 1} : i32", "2:21: the attribute `axis` is given twice"},
      {"%a = neg i64(99999999999999999999)", "2:14: expected a number of at most 64 bits"},
      {"print {format = \"a}", "2:20: expected the string's closing quote, but found the end of the line"},
      {R"(print {format = "\q"})", "2:19: expected one of the escapes"},
      {"if bool(1) {", "4:1: expected `}`, but found the end of the text"},
  };
  for (const auto& [body, message] : cases)
    EXPECT_EQ(syntax_error_of(in_kernel(body)).substr(0, message.size()), message);
}

TEST(Text, RefusesEveryTruncation) {
  for (std::size_t length = 0; length + 1 < kEverything.size(); ++length) {
    ASSERT_NE(syntax_error_of(std::string(kEverything.substr(0, length))), "no error") << length;
  }
}

TEST(Text, NestsUpToTheLimit) {
  const auto nested = [](int depth) {
    std::string body;
    for (int i = 0; i < 2 * depth; ++i) body += i < depth ? "if bool(1) {\n" : "}\n";
    return in_kernel(body);
  };
  verify(parse(nested(kMaxTextNesting)));
  EXPECT_NE(syntax_error_of(nested(100'000)).find("which is the limit"), std::string::npos);
}

}  // namespace
}  // namespace hocket
