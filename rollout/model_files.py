"""What a model's config.json says, found in a moment and without torch or transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from schemas.config import ModelConfig
from schemas.errors import InputError


@dataclass(frozen=True)
class ModelShape:
    """Sizes for planning memory. They are estimates, and 0 where the config does not say."""

    max_length: int
    parameters: int
    layers: int
    hidden: int
    intermediate: int
    cache_values_per_token: int


def inspect_model(model: ModelConfig, key: str = "model.path") -> ModelShape:
    file = _config_file(model, key)
    try:
        config: dict[str, Any] = orjson.loads(file.read_bytes())
    except (OSError, orjson.JSONDecodeError) as error:
        raise InputError(f"{key}: cannot read {file}: {error}") from None
    config = config.get("text_config") or config

    def size(*names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

    context = size("max_position_embeddings", "n_positions", "seq_length")
    max_length = model.max_length or context
    if not max_length:
        raise InputError(f"{file} gives no context length. Set model.max_length.")
    if max_length > context > 0 and not config.get("rope_scaling"):
        raise InputError(f"model.max_length is {max_length}, past the model's own {context}.")
    hidden, layers = size("hidden_size", "n_embd"), size("num_hidden_layers", "n_layer")
    heads = size("num_attention_heads", "n_head") or 1
    head = size("head_dim") or hidden // heads
    cache_heads = size("num_key_value_heads") or heads
    intermediate = size("intermediate_size") or 4 * hidden
    experts = size("num_experts", "num_local_experts", "n_routed_experts")
    feed_forward = experts * (size("moe_intermediate_size") or intermediate) or intermediate
    layer = hidden * (2 * head * (heads + cache_heads) + 3 * feed_forward)
    embeddings = size("vocab_size") * hidden * (1 if config.get("tie_word_embeddings") else 2)
    return ModelShape(
        max_length=max_length,
        parameters=layers * layer + embeddings,
        layers=layers,
        hidden=hidden,
        intermediate=intermediate,
        cache_values_per_token=2 * layers * cache_heads * head,
    )


def _config_file(model: ModelConfig, key: str) -> Path:
    if Path(model.path).is_absolute():
        if not Path(model.path).is_dir():
            raise InputError(f"{key}: {model.path} is not a folder.")
        return Path(model.path, "config.json")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model.path, "config.json", revision=model.revision))
    except errors.GatedRepoError:
        cause = f"is gated. Accept its terms at huggingface.co/{model.path} and set HF_TOKEN."
    except errors.RevisionNotFoundError:
        cause = f"has no revision {model.revision!r}."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "is neither a folder nor a model on the hub. For a private model, set HF_TOKEN."
    except (errors.EntryNotFoundError, OSError) as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        cause = f"is not a folder, and the hub did not give its config.json: {reason}"
    raise InputError(f"{key}: {model.path} {cause}")
