"""Whole steps at real layer sizes and vocabularies, as their libraries write them.

Each takes a function that compiles, or leaves alone, and returns the step. No time depends on the
weights' values, so those are left unset.
"""

import functools

import torch
import transformers

LAYERS, TOKENS, CONTEXT = 2, 4096, 2048
DTYPE = torch.bfloat16


def sizes(hidden, intermediate, heads, key_heads, head_dim, vocabulary, **others):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "vocab_size": vocabulary,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        **others,
    }


MODELS = {
    "Qwen3-0.6B": ("qwen3", sizes(1024, 3072, 16, 8, 128, 151936, tie_word_embeddings=True)),
    "Qwen3-8B": ("qwen3", sizes(4096, 12288, 32, 8, 128, 151936)),
    "Qwen3-4B": ("qwen3", sizes(2560, 9728, 32, 8, 128, 151936, tie_word_embeddings=True)),
    "Llama-3-8B": ("llama", sizes(4096, 14336, 32, 8, 128, 128256)),
    "Mistral-7B": ("mistral", sizes(4096, 14336, 32, 8, 128, 32000, sliding_window=4096)),
    "Gemma-3-4B": ("gemma3_text", sizes(2560, 10240, 8, 4, 256, 262208, sliding_window=1024)),
}


def on_npu(make):
    with torch.device("meta"):
        model = make()
    return model.to(DTYPE).to_empty(device="npu")


def language_model(name, layers):
    kind, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **fields)
    model = on_npu(lambda: transformers.AutoModelForCausalLM.from_config(config))
    model.tie_weights()
    return model


def tokens_for(model, *shape):
    return torch.randint(model.config.vocab_size, shape).to("npu")


def fine_tune(name, compile_, layers=LAYERS, lora=False, checkpointed=False):
    """Forward and backward, as `Trainer` calls them. The optimizer has no matmul."""
    model = language_model(name, layers).train()
    tokens = tokens_for(model, 1, TOKENS)
    if checkpointed:
        model.activation_checkpointing_enable()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    forward = compile_(model)

    def step():
        model.zero_grad()
        forward(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()

    return step


def log_probs(name, compile_):
    """The head's log-probabilities and entropy for RL, with their backward."""
    fields = MODELS[name][1]
    head = on_npu(lambda: torch.nn.Linear(fields["hidden_size"], fields["vocab_size"], bias=False))
    hidden = torch.empty(1, TOKENS, head.in_features, dtype=DTYPE, device="npu").requires_grad_()
    targets = torch.randint(head.out_features, (1, TOKENS, 1)).to("npu")

    @compile_
    def loss():
        logs = head(hidden).float().log_softmax(-1)
        entropy = -(logs.exp() * logs).sum(-1)
        return -(logs.gather(-1, targets).mean() + 0.01 * entropy.mean())

    def step():
        head.weight.grad = hidden.grad = None
        loss().backward()

    return step


def prefill(name, compile_, layers=LAYERS):
    model = language_model(name, layers).eval()
    tokens, forward = tokens_for(model, 1, TOKENS), compile_(model)
    return torch.no_grad()(lambda: forward(tokens, use_cache=True, logits_to_keep=1))


def decode(name, batch, compile_, layers=LAYERS):
    """One token for each sequence, with the static cache and the arguments of `generate`."""
    return decoding_step(language_model(name, layers).eval(), batch, compile_)


def decoding_step(model, batch, compile_):
    config, tokens = model.config, tokens_for(model, batch, 1)
    cache = transformers.StaticCache(config, max_cache_len=CONTEXT)
    shape = batch, config.num_key_value_heads, config.head_dim
    cache.early_initialization(*shape, DTYPE, tokens.device)
    mask = torch.ones(batch, CONTEXT, dtype=torch.long).to("npu")
    forward, positions = compile_(model), torch.zeros_like(tokens)
    return torch.no_grad()(
        lambda: forward(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache)
    )


def diffusion_block(compile_):
    """A double-stream block of FLUX.1, on a picture of 1,024 pixels square."""
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    block = compile_(on_npu(lambda: FluxTransformerBlock(3072, 24, 128)).eval())
    picture, text, time = (
        torch.empty(*shape, 3072, dtype=DTYPE, device="npu")
        for shape in ((1, 4096), (1, 512), (1,))
    )
    rotation = tuple(torch.empty(4096 + 512, 128, device="npu") for _ in range(2))
    return torch.no_grad()(lambda: block(picture, text, time, rotation))


STEPS = {
    "fine-tune Qwen3-0.6B": functools.partial(fine_tune, "Qwen3-0.6B"),
    "LoRA Qwen3-0.6B": functools.partial(fine_tune, "Qwen3-0.6B", lora=True),
    "fine-tune Qwen3-8B": functools.partial(fine_tune, "Qwen3-8B"),
    "checkpointed Qwen3-8B": functools.partial(fine_tune, "Qwen3-8B", checkpointed=True),
    "log-probs Qwen3-8B": functools.partial(log_probs, "Qwen3-8B"),
    "prefill Qwen3-8B": functools.partial(prefill, "Qwen3-8B"),
    **{
        f"decode {batch} Qwen3-8B": functools.partial(decode, "Qwen3-8B", batch)
        for batch in (1, 8, 64)
    },
    "block of FLUX.1": diffusion_block,
}
OTHER_FAMILIES = {
    f"{label} {name}": functools.partial(function, name, *arguments, **options)
    for name in ("Llama-3-8B", "Mistral-7B", "Gemma-3-4B")
    for label, function, arguments, options in (
        ("checkpointed", fine_tune, (), {"checkpointed": True}),
        ("decode 64", decode, (64,), {}),
    )
}
_LAYERS_OF = {"Qwen3-8B": 36, "Llama-3-8B": 32, "Mistral-7B": 32}
DEPTHS = {
    name: layers
    for name in STEPS | OTHER_FAMILIES
    for model, layers in _LAYERS_OF.items()
    if name.endswith(model) and name.startswith(("decode 64", "checkpointed"))
}
