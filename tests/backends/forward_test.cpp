// A forward pass over vLLM's shards against the unsharded one. It goes by the buffers' names and shapes, as an engine
// does, and never looks at a layout's pieces. Rotary embeddings have no weights, and are left out.

#include <cmath>
#include <map>
#include <numeric>

#include <Eigen/Core>

#include "support/catch.h"
#include "support/layouts.h"
#include "support/loaded.h"

namespace reshard::test {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Index = Eigen::Index;
/// One rank's buffers, with all axes but the last as rows.
using Weights = std::map<std::string, Matrix>;

// The same in all the models here.
constexpr Index kHeadSize = 4;
constexpr Index kExpertsPerToken = 2;

std::vector<Weights> weights_of(Loaded& loaded) {
  std::vector<Weights> ranks;
  for (Shards& shards : loaded.ranks()) {
    Weights& weights = ranks.emplace_back();
    for (std::size_t index = 0; index < shards.buffers().size(); ++index) {
      const Buffer& buffer = shards.buffers()[index];
      const auto* values = reinterpret_cast<const float*>(shards.memory(index).data());
      Matrix& matrix = weights[buffer.name];
      matrix.resize(buffer.bytes() / size_of(DType::f32) / buffer.shape.back(), buffer.shape.back());
      std::copy_n(values, matrix.size(), matrix.data());
    }
  }
  return ranks;
}

Matrix times(const Matrix& x, const Matrix& weight) { return x.lazyProduct(weight.transpose()); }

Matrix linear(const Matrix& x, const Weights& weights, const std::string& name, bool with_bias = true) {
  Matrix y = times(x, weights.at(name + ".weight"));
  if (with_bias && weights.contains(name + ".bias")) y.rowwise() += weights.at(name + ".bias").row(0);
  return y;
}

/// RMSNorm over each stretch of a row that is as long as the scale, if the model has that norm.
Matrix norm(Matrix x, const Weights& weights, const std::string& name) {
  if (!weights.contains(name + ".weight")) return x;
  const Matrix& scale = weights.at(name + ".weight");
  for (double* at = x.data(); at != x.data() + x.size(); at += scale.size()) {
    const double root =
        std::sqrt(std::inner_product(at, at + scale.size(), at, 1e-6) / static_cast<double>(scale.size()));
    for (Index index = 0; index < scale.size(); ++index) at[index] *= scale(0, index) / root;
  }
  return x;
}

/// A softmax over the columns of each row that `keep` accepts. The others become 0.
Matrix softmax(Matrix x, const std::function<bool(Index, Index)>& keep) {
  for (Index row = 0; row < x.rows(); ++row) {
    for (Index column = 0; column < x.cols(); ++column)
      x(row, column) = keep(row, column) ? std::exp(x(row, column)) : 0;
    x.row(row) /= x.row(row).sum();
  }
  return x;
}

Matrix attend(const Matrix& queries, const Matrix& keys, const Matrix& v, const Weights& weights,
              const std::string& name) {
  const Matrix q = norm(queries, weights, name + "q_norm");
  const Matrix k = norm(keys, weights, name + "k_norm");
  Matrix heads(q.rows(), q.cols());
  for (Index head = 0; head < q.cols() / kHeadSize; ++head) {
    const Index kv = head / (q.cols() / k.cols()) * kHeadSize;
    const Matrix scores = times(q.middleCols(head * kHeadSize, kHeadSize), k.middleCols(kv, kHeadSize));
    heads.middleCols(head * kHeadSize, kHeadSize) =
        times(softmax(scores / std::sqrt(kHeadSize), std::greater_equal<>()), v.middleCols(kv, kHeadSize).transpose());
  }
  return heads;
}

Matrix swiglu(const Matrix& gate, const Matrix& up) { return gate.array() / (1 + (-gate.array()).exp()) * up.array(); }

Matrix fused_swiglu(const Matrix& both) {
  return swiglu(both.leftCols(both.cols() / 2), both.rightCols(both.cols() / 2));
}

/// The sum of the outputs of `experts`, each weighted by the router.
Matrix mix(const Matrix& x, const Matrix& router, Interval experts, const std::function<Matrix(Index)>& expert) {
  const Matrix logits = times(x, router);
  const Matrix shares = softmax(logits, [&](Index token, Index candidate) {
    return (logits.row(token).array() > logits(token, candidate)).count() < kExpertsPerToken;
  });
  Matrix sum = Matrix::Zero(x.rows(), x.cols());
  for (Index number = experts.begin; number < experts.end; ++number) {
    const Matrix output = expert(number);
    for (Index token = 0; token < x.rows(); ++token) sum.row(token) += shares(token, number) * output.row(token);
  }
  return sum;
}

std::string mlp_name(const Weights& weights, const std::string& layer) {
  return layer + (weights.contains(layer + "block_sparse_moe.gate.weight") ? "block_sparse_moe." : "mlp.");
}

std::string layer_name(int layer) { return "model.layers." + std::to_string(layer) + "."; }

bool has_layer(const Weights& weights, int layer) {
  return weights.contains(layer_name(layer) + "input_layernorm.weight");
}

Matrix whole_mlp(const Matrix& x, const Weights& weights, const std::string& name) {
  const auto dense = [&](const std::string& prefix) {
    const Names parts =
        weights.contains(prefix + "w1.weight") ? Names{"w1", "w3", "w2"} : Names{"gate_proj", "up_proj", "down_proj"};
    return linear(swiglu(linear(x, weights, prefix + parts[0]), linear(x, weights, prefix + parts[1])), weights,
                  prefix + parts[2]);
  };
  if (!weights.contains(name + "gate.weight")) return dense(name);
  const Matrix& router = weights.at(name + "gate.weight");
  return mix(x, router, {0, router.rows()},
             [&](Index expert) { return dense(name + "experts." + std::to_string(expert) + "."); });
}

Matrix whole_logits(const Weights& weights, const std::vector<Index>& tokens) {
  const Matrix& embedding = weights.at("model.embed_tokens.weight");
  Matrix x(tokens.size(), embedding.cols());
  for (Index place = 0; place < x.rows(); ++place) x.row(place) = embedding.row(tokens[place]);
  for (int layer = 0; has_layer(weights, layer); ++layer) {
    const std::string name = layer_name(layer);
    const Matrix input = norm(x, weights, name + "input_layernorm");
    const auto project = [&](const char* part) { return linear(input, weights, name + "self_attn." + part); };
    x += linear(attend(project("q_proj"), project("k_proj"), project("v_proj"), weights, name + "self_attn."), weights,
                name + "self_attn.o_proj");
    x += whole_mlp(norm(x, weights, name + "post_attention_layernorm"), weights, mlp_name(weights, name));
  }
  return linear(norm(x, weights, "model.norm"), weights, "lm_head");
}

/// One rank's terms of the sums that the engine all-reduces. Rank 0 adds the biases that follow a sum.
struct Rank {
  [[nodiscard]] Matrix embed(const std::vector<Index>& tokens) const {
    const Matrix& embedding = weights.at("model.embed_tokens.weight");
    Matrix x = Matrix::Zero(std::ssize(tokens), embedding.cols());
    for (Index place = 0; place < x.rows(); ++place) {
      if (tokens[place] / embedding.rows() == rank) x.row(place) = embedding.row(tokens[place] % embedding.rows());
    }
    return x;
  }

  [[nodiscard]] Matrix attention(const Matrix& x, const std::string& layer) const {
    const std::string name = layer + "self_attn.";
    const Matrix qkv = linear(norm(x, weights, layer + "input_layernorm"), weights, name + "qkv_proj");
    const Index q = weights.at(name + "o_proj.weight").cols();
    const Index kv = (qkv.cols() - q) / 2;
    return linear(attend(qkv.leftCols(q), qkv.middleCols(q, kv), qkv.rightCols(kv), weights, name), weights,
                  name + "o_proj", rank == 0);
  }

  [[nodiscard]] Matrix mlp(const Matrix& residual, const std::string& layer) const {
    const std::string name = mlp_name(weights, layer);
    const Matrix x = norm(residual, weights, layer + "post_attention_layernorm");
    if (weights.contains(name + "gate_up_proj.weight")) {
      return linear(fused_swiglu(linear(x, weights, name + "gate_up_proj")), weights, name + "down_proj", rank == 0);
    }
    const Matrix& router =
        weights.at(name + (weights.contains(name + "gate.weight") ? "" : "experts.") + "gate.weight");
    const Matrix& w13 = weights.at(name + "experts.routed_experts.w13_weight");
    const Matrix& w2 = weights.at(name + "experts.routed_experts.w2_weight");
    const Index all = router.rows();
    const Index local = w2.rows() / x.cols();
    const Index first = local == all ? 0 : rank * (all / tp) + std::min(rank, all % tp);
    return mix(x, router, {first, first + local}, [&](Index expert) {
      const Matrix both = times(x, w13.middleRows((expert - first) * 2 * w2.cols(), 2 * w2.cols()));
      return times(fused_swiglu(both), w2.middleRows((expert - first) * x.cols(), x.cols()));
    });
  }

  const Weights& weights;
  Index rank;
  Index tp;
};

Matrix sharded_logits(const std::vector<Weights>& ranks, const std::vector<Index>& tokens, Index vocabulary) {
  const Index tp = std::ssize(ranks);
  const auto all_reduce = [&](const std::function<Matrix(const Rank&)>& term) {
    Matrix sum = term({ranks[0], 0, tp});
    for (Index rank = 1; rank < tp; ++rank) sum += term({ranks[rank], rank, tp});
    return sum;
  };
  Matrix x = all_reduce([&](const Rank& rank) { return rank.embed(tokens); });
  for (int layer = 0; has_layer(ranks[0], layer); ++layer) {
    x += all_reduce([&](const Rank& rank) { return rank.attention(x, layer_name(layer)); });
    x += all_reduce([&](const Rank& rank) { return rank.mlp(x, layer_name(layer)); });
  }
  const Index rows = ranks[0].at("lm_head.weight").rows();
  Matrix logits(x.rows(), rows * tp);
  for (Index rank = 0; rank < tp; ++rank) {
    logits.middleCols(rank * rows, rows) = linear(norm(x, ranks[rank], "model.norm"), ranks[rank], "lm_head");
  }
  return logits.leftCols(vocabulary);
}

TEST_CASE("a forward pass over the TP shards equals the unsharded one") {
  const Names route = GENERATE(
      Names{"llama", "fsdp1:shard=7", "vllm:tp=2"}, Names{"llama", "megatron:tp=4", "vllm:tp=8"},
      Names{"mixtral", "fsdp2:shard=3", "vllm:tp=4"}, Names{"mixtral", "megatron:tp=2,dp=2,ep=2", "vllm:tp=2,ep=2"},
      Names{"qwen3_moe", "megatron:pp=2,dp=3,ep=3", "vllm:tp=2"},
      Names{"qwen3_moe", "fsdp2:shard=2,tp=2", "vllm:tp=4,ep=4"});
  CAPTURE(route);
  const auto layout = [&](const std::string& spec) {
    return layout_of(spec, config_of(route[0]), {.dtype = DType::f32});
  };
  Loaded whole(route[0], layout("hf"));
  Loaded trainer(route[0], layout(route[1]));
  Loaded engine(trainer, layout(route[2]));

  const Weights weights = weights_of(whole).front();
  const Index vocabulary = weights.at("lm_head.weight").rows();
  std::vector<Index> tokens(12);
  for (Index place = 0; place < std::ssize(tokens); ++place) tokens[place] = (vocabulary - 1 + place * 29) % vocabulary;
  const Matrix expected = whole_logits(weights, tokens);
  std::vector<Weights> ranks = weights_of(engine);
  const auto error = [&] { return (sharded_logits(ranks, tokens, vocabulary) - expected).norm() / expected.norm(); };
  CHECK(error() < 1e-10);

  // The comparison is keen enough to see one matrix on the wrong rank.
  const std::string name = "model.layers.1.self_attn.o_proj.weight";
  ranks.front().at(name).swap(ranks.back().at(name));
  CHECK(error() > 1e-6);
}

}  // namespace
}  // namespace reshard::test
