"""What transformers calls each of our modules. Checkpoints are read and written, and adapters aimed, by these names."""

from gpt2_jax.models.config import Config, GPT2Config

# Its names for GPT-2 are our own. In the Llama family, one of our matrices may be several of its own, stacked.
_LLAMA = {
    "wte": ("embed_tokens",),
    "ln_1": ("input_layernorm",),
    "attn.c_attn": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn.q_norm": ("self_attn.q_norm",),
    "attn.k_norm": ("self_attn.k_norm",),
    "attn.c_proj": ("self_attn.o_proj",),
    "ln_2": ("post_attention_layernorm",),
    "mlp.c_fc": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.c_proj": ("mlp.down_proj",),
    "ln_f": ("norm",),
}
_GLM = _LLAMA | {"mlp.c_fc": ("mlp.gate_up_proj",)}


def body_prefix(config: Config) -> str:
    """What every name but the head's starts with."""
    return "transformer." if isinstance(config, GPT2Config) else "model."


def saved_names(config: Config, module: str) -> list[str]:
    """ "h.0.mlp.c_fc" -> ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"], in a Llama."""
    if module == "lm_head":
        return [module]
    if isinstance(config, GPT2Config):
        return [body_prefix(config) + module]
    prefix = body_prefix(config)
    if module.startswith("h."):
        _, layer, module = module.split(".", 2)
        prefix += f"layers.{layer}."
    return [prefix + name for name in (_GLM if config.model_type == "glm" else _LLAMA)[module]]


def saved_rows(config: Config, module: str, rows: int) -> dict[str, range]:
    """Which of a module's rows go by each of its names."""
    names = saved_names(config, module)
    shares = [config.num_attention_heads, *[config.num_key_value_heads] * 2] if len(names) == 3 else [1] * len(names)
    edges = [rows * sum(shares[:count]) // sum(shares) for count in range(len(names) + 1)]
    return {name: range(edges[i], edges[i + 1]) for i, name in enumerate(names)}
