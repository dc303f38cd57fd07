// A trainer and an engine that reshard has never heard of. The trainer cuts a matrix by rows, unevenly;
// the engine wants it by columns, and transposed. Each only says what it holds and where that is.

#include <iostream>
#include <numeric>
#include <span>
#include <vector>

#include <reshard/reshard.h>

namespace {

constexpr int kRanks = 2;
const reshard::Tensor kWeight{"weight", {4, 6}};

reshard::Layout by_rows() {
  return reshard::Layout({{reshard::Buffer::holding(kWeight, {{0, 3}, {0, 6}}, reshard::DType::f32)},
                          {reshard::Buffer::holding(kWeight, {{3, 4}, {0, 6}}, reshard::DType::f32)}});
}

reshard::Layout by_transposed_columns() {
  std::vector<std::vector<reshard::Buffer>> ranks;
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    const reshard::Piece piece{.tensor = kWeight, .box = {{0, 4}, {3 * rank, 3 * rank + 3}}, .strides = {1, 4}};
    ranks.push_back({{.name = "weight_t", .dtype = reshard::DType::f32, .shape = {3, 4}, .pieces = {piece}}});
  }
  return reshard::Layout(ranks);
}

class TrainerRank : public reshard::ShardSource {
 public:
  TrainerRank(int rank, std::span<const float> rows) : rank_(rank), memory_(std::as_bytes(rows)) {}

  const reshard::Layout& layout() const override { return layout_; }
  int rank() const override { return rank_; }
  std::span<const reshard::ConstMemory> acquire(reshard::Version /*version*/) override { return {&memory_, 1}; }

 private:
  reshard::Layout layout_ = by_rows();
  int rank_;
  reshard::ConstMemory memory_;
};

class EngineRank : public reshard::Sink {
 public:
  explicit EngineRank(int rank) : rank_(rank) {}

  const reshard::Layout& layout() const override { return layout_; }
  int rank() const override { return rank_; }
  std::span<const reshard::Memory> begin(reshard::Version /*version*/) override { return {&memory_, 1}; }
  void commit(reshard::Version version) override {
    std::cout << "rank " << rank_ << " has version " << version << ':';
    for (const float value : values_) std::cout << ' ' << value;
    std::cout << '\n';
  }
  void abort(reshard::Aftermath /*aftermath*/) noexcept override { std::cerr << "the update failed\n"; }

 private:
  reshard::Layout layout_ = by_transposed_columns();
  int rank_;
  std::vector<float> values_ = std::vector<float>(12);
  reshard::Memory memory_ = std::as_writable_bytes(std::span(values_));
};

}  // namespace

int main() try {
  std::vector<float> weight(24);
  std::iota(weight.begin(), weight.end(), 0.0F);
  TrainerRank top(0, std::span(weight).first(18));
  TrainerRank bottom(1, std::span(weight).last(6));
  EngineRank left(0);
  EngineRank right(1);

  // Under mpirun, each process would pass reshard::mpi_group(MPI_COMM_WORLD) and only its own ranks.
  reshard::Connection connection(reshard::ProcessGroup::alone(), {&top, &bottom}, {&left, &right});
  connection.update(1);
  for (float& value : weight) value += 100;
  connection.update(2);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
