"""Gathers the weights under the names that the model's files use, and exports them to a folder."""

import copy
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rollstream.learner.model.lora import flattened
from rollstream.learner.model.policy import VALUE_HEAD, Policy
from rollstream.learner.model.pretrained import Pretrained
from rollstream.learner.model.sharding import local
from rollstream.schemas.config import ModelConfig
from rollstream.schemas.exports import CONFIG_FILE, WEIGHTS_FILE, ExportFormat

Fetch = Callable[[str, Tensor], Tensor]
TensorStream = Iterator[tuple[str, Tensor]]


class LayerShare(NamedTuple):
    """Which layers a rank keeps when the weights are gathered.

    The layers are dealt out in turn to the first `among` ranks. Any later rank gets none.
    """

    rank: int
    among: int


EVERYTHING = LayerShare(0, 1)


def own_tensors(policy: Policy) -> dict[str, Tensor]:
    """Parameters and persistent buffers, under transformers' names, without a tied head."""
    unique = dict(policy.model.named_parameters())
    state = policy.model.state_dict(keep_vars=True)
    return {n: t for n, t in state.items() if n in unique or not isinstance(t, nn.Parameter)}


def trained_tensors(policy: Policy) -> dict[str, Tensor]:
    """The tensors that a checkpoint holds: the adapter's if there is one, or else the model's."""
    if not policy.adapter:
        return own_tensors(policy)
    head = policy.value_head.named_parameters(VALUE_HEAD) if policy.value_head else ()
    return policy.adapter.tensors() | dict(head)


def manifest(
    policy: Policy, dtype: torch.dtype, share: LayerShare = EVERYTHING
) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
    """The name, dtype and shape of each tensor that `gathered` yields, in its order."""
    tensors = outlines(policy, dtype, share=share)
    return [(name, t.dtype, tuple(t.shape)) for name, t in tensors.items()]


def gathered(
    policy: Policy, dtype: torch.dtype, merged: bool = False, share: LayerShare = EVERYTHING
) -> TensorStream:
    """The adapter, if there is one and it is not to be merged, or else the model.

    A collective, which every rank must exhaust. It keeps one whole layer at a time.
    """

    def whole(name: str, tensor: Tensor) -> Tensor:
        wanted = _dtype(tensor, dtype)
        if isinstance(tensor, DTensor) and tensor.device_mesh.size() > 1:
            fetched = tensor.detach().to(wanted).full_tensor()  # type: ignore[attr-defined]
        else:
            fetched = local(tensor).to(wanted)
        if merged and policy.adapter:
            return policy.adapter.unrounded(name, fetched, tensor.dtype)
        return fetched

    return _under_file_names(policy, whole, merged, share)


def config_in(policy: Policy, dtype: torch.dtype) -> Any:
    """The source's whole config, for weights in this precision."""
    config = copy.deepcopy(policy.pretrained.config)
    config.architectures = config.architectures or [type(policy.model).__name__]
    if policy.value_head:
        config.architectures, config.num_labels = None, 1
    parts = filter(None, (getattr(config, name) for name in config.sub_configs))
    for part in (config, *parts):
        part.dtype = dtype
    if not getattr(policy.model.config, "tie_word_embeddings", True):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def outlines(
    policy: Policy, dtype: torch.dtype, merged: bool = False, share: LayerShare = EVERYTHING
) -> dict[str, Tensor]:
    """What `gathered` yields, without the values. It is no collective."""

    def outline(_: str, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=_dtype(tensor, dtype), device="meta")

    return dict(_under_file_names(policy, outline, merged, share))


def _dtype(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    # Buffers, such as a router's bias, are not cast for the learner's compute either.
    return dtype if isinstance(tensor, nn.Parameter) else tensor.dtype


def _under_file_names(
    policy: Policy, fetch: Fetch, merged: bool, share: LayerShare
) -> TensorStream:
    if policy.adapter and not merged:
        for fetched in _dealt([policy.adapter.tensors()], fetch, share):
            yield from ((name, flattened(name, whole)) for name, whole in fetched.items())
        return
    # transformers fuses and renames some weights on loading, always within a layer.
    layer_of = {
        id(tensor): index
        for index, layer in enumerate(policy.layers)
        for tensor in (*layer.parameters(), *layer.buffers())
    }
    parts: dict[int | None, dict[str, Tensor]] = {}
    for name, tensor in own_tensors(policy).items():
        parts.setdefault(layer_of.get(id(tensor)), {})[name] = tensor
    for fetched in _dealt(list(parts.values()), fetch, share):
        if policy.adapter:
            fetched = policy.adapter.merge(fetched)
        yield from revert_weight_conversion(policy.model, fetched).items()


def _dealt(
    parts: list[dict[str, Tensor]], fetch: Fetch, share: LayerShare
) -> Iterator[dict[str, Tensor]]:
    """Yields this rank's parts, and joins in fetching those of the other ranks.

    A whole round is fetched first, so that the ranks work on their parts at the same time.
    """
    for first in range(0, len(parts), share.among):
        mine = {}
        for rank, part in enumerate(parts[first : first + share.among]):
            for name, tensor in part.items():
                fetched = fetch(name, tensor)
                if rank == share.rank:
                    mine[name] = fetched
        if mine:
            yield mine


def write_export(
    policy: Policy,
    tensors: TensorStream,
    source: ModelConfig,
    folder: Path,
    merged: bool,
    form: ExportFormat,
) -> None:
    """Writes what `gathered` gives, as a whole model or as an adapter for peft and vLLM."""
    folder.mkdir(parents=True, exist_ok=True)
    dtype = getattr(torch, form.dtype)
    if policy.adapter and not merged:
        on_host = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in tensors}
        save_file(on_host, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        (folder / CONFIG_FILE).write_text(policy.adapter.config_json, encoding="utf-8")
    else:
        trained = outlines(policy, dtype, merged=True)
        untrained = _untrained(policy.pretrained, dtype, trained)
        copied = ((name, policy.pretrained.read_unused(name)) for name in untrained)
        _write_weights(trained | untrained, chain(tensors, copied), folder, form.file_bytes)
        _write_configs(policy, dtype, source, folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(source.tokenizer_path, **source.hub_options)
    if source.chat_template:
        tokenizer.chat_template = source.chat_template
    tokenizer.save_pretrained(folder)
    give_weights_the_mode_of(folder / "tokenizer_config.json")


def give_weights_the_mode_of(sibling: Path) -> None:
    """safetensors ignores the umask, so another user's server could read all but the weights."""
    for file in sibling.parent.glob("*.safetensors"):
        with suppress(OSError):  # Some mounts have fixed modes.
            shutil.copymode(sibling, file)


def _untrained(
    pretrained: Pretrained, dtype: torch.dtype, trained: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Outlines of what only the source's files hold: a vision tower, or layers for speculation."""
    # A tensor that the source keeps in another precision than the others needs that one.
    return {
        name: outline.to(dtype) if outline.dtype == pretrained.usual_dtype else outline
        for name, outline in pretrained.unused.items()
        if name not in trained
    }


def _write_weights(
    expected: dict[str, Tensor], tensors: TensorStream, folder: Path, file_bytes: int
) -> None:
    split = split_state_dict_into_shards_factory(
        expected,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=file_bytes,
    )
    unwritten: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        file = split.tensor_to_filename[name]
        # A copy, because safetensors refuses the views into which fused weights are split.
        unwritten[file][name] = tensor.to(
            "cpu", expected[name].dtype, copy=True, memory_format=torch.contiguous_format
        )
        if len(unwritten[file]) == len(split.filename_to_tensors[file]):
            save_file(unwritten.pop(file), folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        # Loaders prefer an earlier export's single file to the index.
        (folder / "model.safetensors").unlink(missing_ok=True)
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_configs(policy: Policy, dtype: torch.dtype, source: ModelConfig, folder: Path) -> None:
    config = config_in(policy, dtype)
    if policy.model.is_remote_code():
        custom_object_save(policy.model, folder, config=config)
    config.save_pretrained(folder)
    # `save_pretrained` would refuse the contradictory defaults that many published models have.
    policy.model.generation_config.to_json_file(folder / "generation_config.json")
    for file in map(Path, policy.pretrained.processor_files):
        # A processor would prefer the source's template to the one that was trained with.
        if not (source.chat_template and file.name == "chat_template.json"):
            shutil.copyfile(file, folder / file.name)
