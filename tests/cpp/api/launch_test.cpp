#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "support.hpp"

namespace {

using ct::Tile;

std::atomic<int> traces = 0;

void scale_body(const ct::Array& x, ct::IndexedWithInt64 y, ct::Scalar<float> factor, ct::Constant<int> size) {
  ++traces;
  ct::store(y, {ct::bid(0)}, ct::load(x, {ct::bid(0)}, {size}) * factor);
}

auto scaling() { return ct::kernel("scale", {"x", "y"}, scale_body); }

TEST(Launch, TheLambdaRunsOnceForEachSpecialization) {
  const auto scale = scaling();
  Floats x{1, 2, 3};
  Floats y(3);
  traces = 0;
  ct::launch(nullptr, {2}, scale, {array_over(x), array_over(y), 2, 2});
  EXPECT_EQ(y, (Floats{2, 4, 6}));
  ct::launch(nullptr, {2}, scale, {array_over(y), array_over(x), 0.25, 2});
  EXPECT_EQ(x, (Floats{0.5, 1, 1.5}));
  EXPECT_EQ(traces, 1);
  ct::launch(nullptr, {1}, scale, {array_over(y), array_over(x), 1, 4});
  ct::launch(nullptr, {1}, scale, {array_over(x), array_over(x), 2, 4});
  EXPECT_EQ(x, (Floats{4, 8, 12}));
  EXPECT_EQ(traces, 3);
}

TEST(Launch, EveryKindOfParameterArrives) {
  const auto kernel =
      ct::kernel("all", [](ct::ArrayList list, ct::Array out, ct::Scalar<bool> flag, ct::Scalar<std::int64_t> wide,
                           ct::Constant<ct::DType> dtype, ct::Constant<double> half) {
        Tile total = ct::zeros({2}, dtype);
        for (const Tile i : ct::range(list.size())) total += ct::load(list[i], {0}, {2}).astype(dtype) * half;
        ct::store(out, {0}, (total + ct::where(flag, wide >> 40, 0)).astype(ct::float32));
      });
  Floats x{2, 0, 4, 0};
  Floats out(2);
  const std::vector list{ct::host_array(x.data(), ct::float32, {2}, {2}),
                         ct::host_array(&x[2], ct::float32, {2}, {-2})};
  ct::interpret({1}, kernel, {list, array_over(out), true, std::int64_t{5} << 40, ct::float64, 0.5});
  EXPECT_EQ(out, (Floats{8, 8}));
  out = {};
  out.resize(2);
  ct::emulate({1}, kernel, {list, array_over(out), false, 1, ct::float64, 0.5});
  EXPECT_EQ(out, (Floats{3, 3}));
}

TEST(Launch, ThreadsShareAKernel) {
  const auto scale = scaling();
  std::vector<Floats> results(8, Floats{1});
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 8; ++i) {
      threads.emplace_back([&, i] {
        ct::interpret({1}, scale, {array_over(results[i]), array_over(results[i]), static_cast<float>(i), 1 + (i % 3)});
      });
    }
  }
  for (int i = 0; i < 8; ++i) EXPECT_EQ(results[i][0], i);
}

TEST(Launch, BadArgumentsAreRefusedByName) {
  const auto scale = scaling();
  Floats x(4);
  const ct::ArrayRef good = array_over(x);
  const auto refusal = [&](const ct::ArrayRef& y, ct::Grid grid = {}) {
    return error_of<std::invalid_argument>([&] { ct::interpret(grid, scale, {good, y, 1, 4}); });
  };
  EXPECT_TRUE(says(refusal(ct::host_array(std::as_const(x).data(), ct::float32, {4})), "`y` is read-only"));
  EXPECT_TRUE(says(refusal(ct::host_array(x.data(), ct::float32, {4}, {1, 1})), "`y` has 1 extents, but 2 strides"));
  EXPECT_TRUE(says(refusal({.shape = {4}}), "`y` has no memory"));
  EXPECT_TRUE(says(refusal({.data = x.data(), .shape = {4}, .gpu = 0}), "`y` is on GPU 0, but `x` is on the host"));
  EXPECT_TRUE(says(refusal(good, {1, -1}), "the grid is (1, -1, 1)"));
  EXPECT_THROW(ct::interpret({}, scale, {ct::host_array(x.data(), ct::float32, {1}, {}), good, 1, 0}),
               ct::TileTypeError);
  EXPECT_THROW(ct::kernel("none", {"x"}, [] {}), std::invalid_argument);
  EXPECT_TRUE(says(error_of<std::invalid_argument>([&] { (void)scale.replace_hints({.schedule = {.depth = 0}}); }),
                   "depth must be from 1 to 32, not 0"));
  EXPECT_TRUE(says(error_of<ct::TileValueError>([&] { ct::compile(scale, {good, good, 1, 4}, {.target = "sm_1"}); }),
                   "there is no target"));
}

TEST(Launch, TheEmulatorNamesTheLineOfAStrayAccess) {
  const int line = __LINE__ + 2;
  const auto stray = ct::kernel(
      "stray", [](ct::Array x) { ct::store(x, {0}, ct::ones({1024}, ct::float32), {.check_bounds = false}); });
  Floats x(4);
  const auto error = error_of<ct::TileValueError>([&] { ct::emulate({1}, stray, {array_over(x)}); });
  EXPECT_TRUE(error.file.ends_with(__FILE__)) << error.file;
  EXPECT_EQ(error.line, line);
}

TEST(Launch, HintsOfLoopsAndAccessesReachTheCode) {
  const auto hinted = ct::kernel("hinted", [](ct::Array x, ct::Scalar<int> n) {
    for (const Tile k : ct::range(n, {.unroll = 3})) {
      ct::store(x, {k + 1}, ct::load(x, {k}, {128}, {.eviction = ct::Eviction::First}),
                {.eviction = ct::Eviction::Last});
    }
  });
  Floats x(256);
  const ct::CompiledKernel compiled = ct::compile(hinted, {array_over(x), 1}, {.target = "sm_90a"});
  EXPECT_NE(compiled.cuda.find("#pragma unroll 3"), std::string::npos);
  for (const char* policy : {"evict_first", "evict_last"})
    EXPECT_NE(compiled.ptx.find(policy), std::string::npos) << policy;
}

constexpr int kLoadLine = __LINE__ + 4;
const auto product = ct::kernel("product", {"a", "c"}, [](ct::Array a, ct::Array c) {
  Tile acc = ct::zeros({64, 64}, ct::float32);
  for (const Tile k : ct::range(ct::num_tiles(a, 1, {64, 64}))) {
    const Tile x = ct::load(a, {0, k}, {64, 64});
    acc = ct::mma(x, x.transpose(), acc);
  }
  ct::store(c, {0, 0}, acc);
});

struct Product : testing::Test {
  std::vector<std::uint16_t> ones = std::vector<std::uint16_t>(std::size_t{64} * 256, 0x3C00);
  Floats out = Floats(std::size_t{64} * 64);
  decltype(product)::Arguments args{ct::host_array(ones.data(), ct::float16, {64, 256}), array_over(out, {64, 64})};
};

TEST_F(Product, AClusterSharesTheWorkOfABlock) {
  for (const ct::Hints& hints : {ct::Hints{.num_ctas = 2}, ct::Hints{.schedule = {.split_k = 2}}}) {
    const auto hinted = product.replace_hints(hints);
    const ct::CompiledKernel compiled = ct::compile(hinted, args, {.target = "sm_90a"});
    EXPECT_NE(compiled.ptx.find(".reqnctapercluster 2"), std::string::npos);
  }
  EXPECT_THROW((void)product.replace_hints({.num_ctas = 3}), std::invalid_argument);
}

TEST_F(Product, HintsSteerTheScheduleAndTheReportSaysSo) {
  const auto hinted = product.replace_hints({.schedule = {.depth = 2, .persistent = false}});
  const ct::CompiledKernel compiled = ct::compile(hinted, args, {.target = "sm_90a"});
  const ct::Report& report = compiled.report;
  EXPECT_EQ(report.verdict, "proved");
  EXPECT_EQ(report.roles.size(), 2);
  EXPECT_EQ(report.channels.at(0).depth, 2);
  EXPECT_FALSE(report.persistent);
  EXPECT_NE(report.text.find("launch_test.cpp:" + std::to_string(kLoadLine) + ": the load from `a` uses TMA"),
            std::string::npos)
      << report.text;
  EXPECT_TRUE(compiled.cubin.starts_with("\177ELF"));
  EXPECT_NE(compiled.ptx.find("wgmma"), std::string::npos);

  const ct::Statistics counted = ct::emulate({1}, hinted, args, {.target = "sm_90a", .sms = 1, .seed = 5});
  EXPECT_EQ(out, Floats(out.size(), 256));
  EXPECT_EQ(counted.roles.at(report.roles[0].name).products + counted.roles.at(report.roles[1].name).products,
            counted.total.products);
  EXPECT_GT(counted.total.products, 0);
}

TEST_F(Product, ItRunsInTensorMemory) {
  EXPECT_NE(ct::compile(product, args, {.target = "sm_100a"}).ptx.find("tcgen05.mma"), std::string::npos);
  EXPECT_GT(ct::emulate({1}, product, args, {.target = "sm_100a"}).total.products, 0);
  EXPECT_EQ(out, Floats(out.size(), 256));
}

TEST_F(Product, ItIsExported) {
  const std::filesystem::path folder =
      std::filesystem::path(testing::TempDir()) / ("hocket " + std::to_string(getpid()));
  EXPECT_THROW(ct::export_kernel(product, args, folder / "p.cubin", {.target = "sm_90a"}), std::system_error);
  std::filesystem::create_directory(folder);
  ct::export_kernel(product, args, folder / "p.cubin", {.target = "sm_90a", .symbol = "gram"});
  const auto contents = [&](const char* name) {
    return (std::stringstream() << std::ifstream(folder / name).rdbuf()).str();
  };
  EXPECT_TRUE(contents("p.cubin").starts_with("\177ELF"));
  EXPECT_NE(contents("p.h").find("a.strides[1] must be 1"), std::string::npos);
  EXPECT_NE(contents("p.c").find("hocket_status gram_launch("), std::string::npos);
  std::filesystem::remove_all(folder);
}

}  // namespace
