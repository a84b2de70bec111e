"""Tiny models of the architectures that each need something of their own from the learner."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny import write_tiny_model

SHAPE = dict(
    vocab_size=12,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=1,
    # Large enough for attention patterns and caps to matter.
    initializer_range=0.15,
)
MIXED = dict(sliding_window=3, layer_types=["sliding_attention", "full_attention"])
OPTIONS = {
    "llama": dict(tie_word_embeddings=True),
    "qwen2": dict(use_sliding_window=True, **MIXED),
    "qwen3": {},
    "mistral": dict(sliding_window=4),
    "qwen3_moe": dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=16),
    "mixtral": dict(num_local_experts=3),
    "glm4_moe": dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "gemma3_text": dict(final_logit_softcapping=1.5, **MIXED),
    "cohere": dict(logit_scale=0.3),
    "granite": dict(logits_scaling=3.0, attention_multiplier=0.5),
    "phi": {},
    "gemma2": dict(attn_logit_softcapping=0.05, **MIXED),
    "gpt_oss": dict(num_local_experts=2, num_experts_per_tok=1, **MIXED),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "bloom": {},
}


def write_model(folder, kind, **overrides):
    write_tiny_model(folder)
    config = AutoConfig.for_model(kind, **SHAPE | OPTIONS[kind] | overrides)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("bias"):
                tensor.normal_(0, 0.2)
    model.save_pretrained(folder)
    return folder
