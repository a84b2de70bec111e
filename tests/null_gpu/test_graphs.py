"""A layer's graphs, launches and waits on the null GPU. Functions that are not tests run there."""

import dataclasses
from itertools import product

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.null_gpu import driver
from benchmarks.null_gpu.rehearsal import Rehearsal
from rollstream.learner.model.head import Exclusions
from rollstream.learner.packing import Masks, pack
from rollstream.tinker.operations import AdapterSpec
from tests.support.graphs import counting_compiler

DENSE = {
    "model_type": "qwen3",
    "vocab_size": 512,
    "hidden_size": 1536,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
SLIDING = DENSE | {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2}
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
HYBRID = DENSE | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention"] * 3,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
RECOMPUTED = {"learner.activation_checkpointing": True}
# A prompt, and its replies' stored tokens. In the first, all of a layout's sizes are equal. At
# 3,414 and at 4,096 tokens of this width, Inductor's choice of fused reductions could change.
SHAPES = [
    (100, [412]),
    (128, [300] * 4),
    (37, [0]),
    (1, [0]),
    (1, [1, 1, 1]),
    (14, [3400]),
    (96, [1000] * 4),
    (192, [1000] * 8),
]


@dataclasses.dataclass
class Seen:
    graphs: int
    """In the first step, with those of the head."""
    later_graphs: int
    breaks: int
    launches: int
    """Of one micro-batch, forward and backward."""
    waits: int
    """Of one micro-batch."""
    expert_graphs: int
    """Those that run experts. They are not counted under Inductor."""


def rehearse(model, settings=None, backend="inductor"):
    compiler, counter = counting_compiler(backend)
    if backend != "inductor":
        torch.compile = compiler
    run = Rehearsal(model, 4, settings)
    first, *others = (run.micro_batch(*shape) for shape in SHAPES)
    graphs = run.step(first).graphs
    later = run.step(*others, pack([], run.update)).graphs
    one, two = (run.step(*(run.micro_batch(*SHAPES[1]) for _ in range(n))) for n in (1, 2))
    breaks = counters["graph_break"].total()
    launches, waits = two.launches - one.launches, two.syncs - one.syncs
    expert_graphs = sum("grouped_mm" in graph.code for graph in counter.graphs)
    return Seen(graphs, later, breaks, launches, waits, expert_graphs)


@pytest.fixture(scope="module")
def dense(null_gpu):
    return null_gpu(rehearse, DENSE)


def test_all_dense_layers_share_one_graph_for_all_sizes(dense):
    assert (dense.graphs, dense.later_graphs, dense.breaks, dense.waits) == (1 + 1, 0, 0, 0)


def test_recomputed_layers_with_an_adapter_or_a_window_are_whole_graphs(null_gpu):
    seen = null_gpu(rehearse, SLIDING, RECOMPUTED | {"learner.lora_rank": 8}, "eager")
    # The first layer's input needs no gradient, and the last layer has the window. The head is
    # recomputed too, so its forward pass has a graph that leaves the derivatives out.
    assert (seen.graphs, seen.later_graphs, seen.breaks, seen.waits) == (3 + 2, 0, 0, 0)


def graphs_of_deep_trees():
    torch.compile, _ = counting_compiler("eager")
    run = Rehearsal(DENSE, 4)
    shapes = [(4000, [50] * 20), (3000, [70] * 64), (7000, [9] * 5), SHAPES[1], SHAPES[0]]
    return [
        (usage.graphs, usage.syncs) for usage in (run.step(run.micro_batch(*s)) for s in shapes)
    ]


def test_trees_that_attend_in_pieces_share_their_graphs_and_add_no_wait(null_gpu):
    first, second, third, _, plain = null_gpu(graphs_of_deep_trees)
    assert first[0] and second == third == plain and plain[0] == 0


def test_routers_replay_inside_their_layers_graph(null_gpu):
    seen = null_gpu(rehearse, EXPERTS, {"learner.replay_routing": True}, "eager")
    assert (seen.graphs, seen.later_graphs, seen.breaks, seen.waits) == (1 + 1, 0, 0, 0)


def test_a_hybrid_launches_few_kernels_and_never_waits(null_gpu, dense):
    seen = null_gpu(rehearse, HYBRID)
    assert (seen.later_graphs, seen.waits) == (0, 0)
    assert seen.launches < 2.5 * dense.launches


def test_expert_ranks_compile_their_experts_and_wait_once_in_a_recomputed_layer(null_gpu):
    seen = null_gpu(rehearse, EXPERTS, RECOMPUTED | {"learner.expert_parallel": 2}, "eager")
    assert (seen.expert_graphs, seen.later_graphs) == (1, 0)
    assert seen.waits == EXPERTS["num_hidden_layers"]


def graphs_of_adapters(kinds):
    """For each call. A kind is a rank, whether the MLP is adapted, and whether it trains."""
    torch.compile, _ = counting_compiler("eager")
    model = DENSE | {"num_hidden_layers": 1}
    run = Rehearsal(model, 4, {"learner.lora_rank": 32}, frozen=True)
    lora, graphs = run.trainer.multi_lora, []
    for rank, adapts_mlp, trains in kinds:
        lora.apply_none()
        with driver.measured() as usage, torch.set_grad_enabled(trains):
            if rank:
                spec = AdapterSpec(rank, alpha=32, seed=0, train_mlp=adapts_mlp)
                lora.apply(spec, lora.initial_values(spec).cuda().requires_grad_())
            run.trainer.policy(run.micro_batch(*SHAPES[1]), 1.0)
        graphs.append(usage.graphs)
    return graphs


def test_tinkers_adapters_are_compiled_past_dynamos_own_limit_of_eight_graphs(null_gpu):
    kinds = [*product((16, 1), (True, False), (True, False)), (0, False, False)]
    graphs = null_gpu(graphs_of_adapters, kinds * 2)
    assert all(graphs[:9]) and not any(graphs[9:])


def exclude():
    masks = Masks(np.array([2, 0, 1], np.int32), np.array([5, 6, 7], np.int32))
    with driver.measured() as usage:
        Exclusions(masks, [1, 2], torch.device("cuda")).of(slice(1, 3), 100)
    return usage


def test_sampling_masks_and_bans_reach_the_gpu_without_a_wait(null_gpu):
    usage = null_gpu(exclude)
    assert usage.to_device > 0 and (usage.syncs, usage.pageable_copies) == (0, 0)
