"""Small models with seeded weights, saved as vLLM loads them."""

import safetensors.torch
import torch
import transformers

SIZES = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}


def dense(folder):
    return _saved(transformers.Qwen3Config(**SIZES), folder)


def llama(folder):
    scaled = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    scaled |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500000.0}
    return _saved(transformers.LlamaConfig(**SIZES, rope_parameters=scaled), folder)


def qwen2(folder):
    """It has biases on q, k and v."""
    model = _saved(transformers.Qwen2Config(**SIZES), folder)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder)
    return model


def experts(folder):
    routing = {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
    return _saved(
        transformers.Qwen3MoeConfig(**SIZES, **routing, moe_intermediate_size=128), folder
    )


def deepseek(folder):
    """Latent attention, a dense layer, and then a mixture with a shared expert."""
    sizes = {name: size for name, size in SIZES.items() if name != "head_dim"}
    sizes |= {"num_key_value_heads": 4, "q_lora_rank": 128, "moe_intermediate_size": 128}
    routing = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    routing |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "first_k_dense_replace": 1}
    return _saved(
        transformers.DeepseekV3Config(**sizes | routing | {"initializer_range": 0.04}), folder
    )


def gemma(folder):
    """One layer with a sliding window, and one without."""
    kinds = ["sliding_attention", "full_attention"]
    config = transformers.Gemma3TextConfig(**SIZES, layer_types=kinds, tie_word_embeddings=False)
    return _saved(config, folder)


def w8a8_llama(folder):
    w8a8(folder, llama)


def w8a8_experts(folder):
    w8a8(folder, experts)


def w8a8(folder, save=dense):
    """int8 weights with a scale for each channel, and activations quantised for each token."""
    model = save(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale = weights[f"{name}_scale"] = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name].float() / scale).round().clamp(-127, 127).to(torch.int8)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    model.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {"group_0": scheme},
    }
    model.config.save_pretrained(folder)


def _saved(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(folder)
    return model
