#include "backends/models/families.h"

namespace reshard {
namespace {

std::vector<Family> make_families() {
  using enum Role;
  const std::vector<Module> attention{
      {"self_attn.q_proj", q}, {"self_attn.k_proj", k}, {"self_attn.v_proj", v}, {"self_attn.o_proj", o}};
  std::vector<Module> normed_attention = attention;
  normed_attention.push_back({"self_attn.q_norm", q_norm});
  normed_attention.push_back({"self_attn.k_norm", k_norm});
  const BiasRule attention_bias{"attention_bias", {q, k, v, o}};

  return {
      {.model_type = "llama",
       .architecture = "LlamaForCausalLM",
       .attention = attention,
       .biases = {attention_bias, {"mlp_bias", {gate, up, down}}}},
      {.model_type = "qwen2",
       .architecture = "Qwen2ForCausalLM",
       .attention = attention,
       .biases = {{nullptr, {q, k, v}}}},
      {.model_type = "qwen3",
       .architecture = "Qwen3ForCausalLM",
       .attention = normed_attention,
       .biases = {attention_bias},
       .default_head_size = 128},
      {.model_type = "qwen3_moe",
       .architecture = "Qwen3MoeForCausalLM",
       .attention = normed_attention,
       .mixture = {{"mlp.gate", router},
                   {"mlp.experts.{}.gate_proj", expert_gate},
                   {"mlp.experts.{}.up_proj", expert_up},
                   {"mlp.experts.{}.down_proj", expert_down}},
       .biases = {attention_bias}},
      {.model_type = "mixtral",
       .architecture = "MixtralForCausalLM",
       .attention = attention,
       .mixture = {{"block_sparse_moe.gate", router},
                   {"block_sparse_moe.experts.{}.w1", expert_gate},
                   {"block_sparse_moe.experts.{}.w2", expert_down},
                   {"block_sparse_moe.experts.{}.w3", expert_up}}},
      {.model_type = "deepseek_v3",
       .architecture = "DeepseekV3ForCausalLM",
       .attention = {{"self_attn.q_proj", q},
                     {"self_attn.q_a_proj", q_down},
                     {"self_attn.q_a_layernorm", q_down_norm},
                     {"self_attn.q_b_proj", q_up},
                     {"self_attn.kv_a_proj_with_mqa", kv_down},
                     {"self_attn.kv_a_layernorm", kv_down_norm},
                     {"self_attn.kv_b_proj", kv_up},
                     {"self_attn.o_proj", o}},
       .mixture = {{"mlp.experts.{}.gate_proj", expert_gate},
                   {"mlp.experts.{}.up_proj", expert_up},
                   {"mlp.experts.{}.down_proj", expert_down},
                   {"mlp.gate", router},
                   {"mlp.gate.e_score_correction_bias", router_bias},
                   {"mlp.shared_experts.gate_proj", shared_gate},
                   {"mlp.shared_experts.up_proj", shared_up},
                   {"mlp.shared_experts.down_proj", shared_down}},
       .mtp = {{"enorm", mtp_embedding_norm},
               {"hnorm", mtp_hidden_norm},
               {"eh_proj", mtp_projection},
               {"shared_head.norm", mtp_final_norm}},
       .biases = {{"attention_bias", {q_down, kv_down, o}}}},
  };
}

}  // namespace

std::span<const Family> families() {
  static const std::vector<Family> table = make_families();
  return table;
}

}  // namespace reshard
