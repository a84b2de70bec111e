"""Placement on simulated GPUs, down to the commands and variables that processes are given."""

import importlib.metadata
import json
import os
import sys
from pathlib import Path

import pytest

from rollstream.common.config_files import load_config
from rollstream.common.model_files import inspect_model
from rollstream.launch import services
from rollstream.launch.servers import server_command
from rollstream.planner import GIB, Gpu, place, visible_gpus
from rollstream.planner.fitting import Fitter
from rollstream.planner.report import describe
from rollstream.schemas.errors import InputError
from tests.gpu import test_training_on_gpus as on_gpus
from tests.support.runs import tiny_config
from tests.support.shapes import shape

RECIPES = Path(__file__).parents[3] / "examples" / "recipes"
H100 = 81559 * 2**20

QWEN3_4B = shape("qwen3-4b", 10240)
QWEN3_06B = shape("qwen3-0.6b", 1536)
DISTILL_15B = shape("distill-1.5b", 2304)


@pytest.fixture
def placed(tmp_path, monkeypatch):
    for name in ("NCCL_HOSTID", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    plain = tmp_path / "plain.toml"
    plain.write_text('[model]\npath = "some/model"\n')

    # Any executable stands for vLLM, since nothing is started.
    everywhere = f"inference.command={sys.executable}", f"run.dir={tmp_path}/run"

    def placed(gpus, *overrides, config=plain, model=DISTILL_15B, cores=16, memory=H100):
        indices = range(gpus) if isinstance(gpus, int) else gpus
        config = load_config(config, [*everywhere, *overrides])
        return place(config, model, [Gpu(index, memory) for index in indices], cores)

    return placed


def devices(service):
    return service.environment["CUDA_VISIBLE_DEVICES"]


def learner(placement):
    return services.RanksService(placement, "learner")


def servers(placement):
    return services.servers(placement, store=None)


def layout(placement):
    """The learner's devices, each server's, and the transport."""
    transport = placement.config.inference.transport
    return devices(learner(placement)), list(map(devices, servers(placement))), transport


def flags(server):
    """Each flag, with the word after it."""
    command = server_command(server.config, server.replica, 8000)
    pairs = zip(command, [*command[1:], ""], strict=True)
    return {flag: value for flag, value in pairs if flag.startswith("--")}


async def test_the_4b_recipe_gives_four_gpus_to_servers_and_four_to_the_learner(placed):
    placement = placed(8, config=RECIPES / "qwen3-4b.toml", model=QWEN3_4B, cores=96)
    assert layout(placement) == ("4,5,6,7", ["0", "1", "2", "3"], "nccl")
    assert "--nproc-per-node=4" in await learner(placement).prepare()
    syncer = services.syncer(placement)
    assert devices(syncer) == "4"
    for server in servers(placement):
        given = flags(server)
        assert json.loads(given["--weight-transfer-config"]) == {"backend": "nccl"}
        assert (given["--dtype"], given["--max-model-len"]) == ("bfloat16", "10240")
        assert given["--logprobs-mode"] == "processed_logprobs"
        assert given["--host"] == "127.0.0.1"
        assert "--language-model-only" in given
        assert given["--gpu-memory-utilization"] == "0.92"
        assert not {"--kv-cache-memory-bytes", "--enforce-eager"} & set(given)
        assert server.environment["VLLM_SERVER_DEV_MODE"] == "1"
        assert "VLLM_ALLOW_INSECURE_SERIALIZATION" not in server.environment
    for service in (learner(placement), syncer, *servers(placement)):
        assert "NCCL_HOSTID" not in service.environment, "it would forgo NVLink"
    assert placement.fits


@pytest.mark.parametrize(("gpus", "transport"), [(1, "ipc"), (2, "nccl"), (8, "nccl")])
def test_the_gsm8k_recipe_fits_any_number_of_gpus(placed, gpus, transport):
    placement = placed(gpus, config=RECIPES / "gsm8k.toml", model=QWEN3_06B)
    assert placement.config.inference.transport == transport
    assert len({*placement.learner_gpus, *placement.server_gpus}) == gpus
    assert placement.fits


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (2, [], ("1", ["0"], "nccl")),
        (3, [], ("2", ["0", "1"], "nccl")),
        (8, [], ("6,7", list("012345"), "nccl")),
        (4, ["learner.ranks=1"], ("3", ["0", "1", "2"], "nccl")),
        (4, ["inference.replicas=1"], ("1,2,3", ["0"], "nccl")),
        (4, ["inference.replicas=3"], ("3", ["0", "1", "2"], "nccl")),
        (4, ["inference.replicas=4"], ("2,3", ["0", "0", "1", "1"], "nccl")),
        (4, ["learner.gpus=[0, 2]"], ("0,2", ["1", "3"], "nccl")),
        (4, ["inference.gpus=[3]"], ("0,1,2", ["3"], "nccl")),
        (4, ["learner.gpus=[3]", "inference.gpus=[1]"], ("3", ["1"], "nccl")),
        (2, ["learner.ranks=2", "inference.replicas=2"], ("0,1", ["0", "1"], "ipc")),
        (8, ["inference.tensor_parallel=2"], ("6,7", ["0,1", "2,3", "4,5"], "nccl")),
        (6, ["inference.tensor_parallel=2"], ("4,5", ["0,1", "2,3"], "nccl")),
        (2, ["inference.tensor_parallel=2", "inference.replicas=1"], ("0,1", ["0,1"], "ipc")),
        (2, ["inference.urls=['http://127.0.0.1:1']"], ("0,1", [], "nccl")),
        (2, ["learner.lora_rank=8"], ("1", ["0"], "disk")),
        (0, [], ("", [""], "disk")),
        ([5, 2, 7], ["learner.gpus=[0]"], ("5", ["2", "7"], "nccl")),
    ],
)
def test_gpus_are_split_as_far_as_the_config_leaves_it_open(placed, gpus, overrides, expected):
    # With so few cores, no GPU gets a second server unless the config asks for it.
    assert layout(placed(gpus, *overrides, cores=3)) == expected


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_placement_leaves_its_processes_nothing_to_decide(placed, gpus):
    config = placed(gpus).config
    assert "auto" not in (config.model.dtype, config.inference.engine, config.inference.transport)
    assert config.learner.compile is bool(gpus)
    assert config.model.context_length == DISTILL_15B.max_length
    assert config.learner.ranks == config.inference.tensor_parallel == 1


def test_a_parallel_server_is_told_its_width_and_ipc_reaches_all_its_gpus(placed):
    placement = placed(2, "inference.tensor_parallel=2")
    assert {flags(server)["--tensor-parallel-size"] for server in servers(placement)} == {"2"}
    assert devices(services.syncer(placement)) == "0,1"


def test_gloo_reaches_vllm_through_its_nccl_receiver(placed):
    (server,) = servers(placed(0, "inference.transport=gloo"))
    assert json.loads(flags(server)["--weight-transfer-config"]) == {"backend": "nccl"}


def test_delta_needs_no_gpu_for_the_syncer_and_host_memory_on_both_sides(placed):
    placement, over_nccl = placed(8, "inference.transport=delta"), placed(8)
    assert devices(services.syncer(placement)) == ""
    assert not any("syncer" in parts for parts in placement.memory.values())
    for server in servers(placement):
        assert json.loads(flags(server)["--weight-transfer-config"]) == {"backend": "sparse_disk"}
    text = describe(placement, list(placement.memory), DISTILL_15B)
    assert "3.3  the weights last published" in text and "/dev/shm" not in text
    copies = len(placement.replicas) * 2 * DISTILL_15B.parameters / GIB
    assert f"{copies:.1f}  each server's copy" in text and "Run folder: about 9.9 GiB" in text
    assert "59.6 GiB for the latest 2 checkpoints and the next, at 19.9 each" in text
    assert "server's copy" not in describe(over_nccl, list(over_nccl.memory), DISTILL_15B)
    with pytest.raises(InputError, match="LoRA adapter from a folder"):
        placed(8, "inference.transport=delta", "learner.lora_rank=8")


def cache_bytes(placement):
    return sum(int(flags(server)["--kv-cache-memory-bytes"]) for server in servers(placement))


def test_one_80_gb_card_holds_the_learner_and_several_servers(placed):
    placement = placed(1, "learner.pack_tokens=12288")
    count = len(placement.replicas)
    assert count > 1 and layout(placement) == ("0", ["0"] * count, "ipc")
    for server in servers(placement):
        assert server.environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] == "1"
        assert server.environment["OMP_NUM_THREADS"] == "1"
        assert flags(server)["--max-num-seqs"] == "256"
    # What a compiled learner of this size took on an H200, with this many tokens packed.
    training, weights = 47 * GIB, 2 * DISTILL_15B.parameters
    claimed = sum(float(flags(s)["--gpu-memory-utilization"]) for s in servers(placement)) * H100
    assert count * (weights + GIB) + cache_bytes(placement) < claimed
    assert training + 2 * GIB + claimed < H100
    assert placement.fits


def test_a_shared_card_gets_no_more_servers_than_the_learner_keeps_up_with(placed):
    chosen, four = (placed(1, *more, memory=2 * H100) for more in ([], ["inference.replicas=4"]))
    assert len(chosen.replicas) == 2 and four.fits and four.throughput.limit == "learner"
    assert chosen.throughput.tokens_per_second > 1.5 * four.throughput.tokens_per_second


def test_a_gpu_without_a_learner_gets_several_servers_of_a_small_model(placed):
    placement = placed(8, cores=96)
    assert len(placement.replicas) >= 2 * len(placement.server_gpus) > 8
    for gpu in placement.server_gpus:
        on_it = [each for each in servers(placement) if devices(each) == str(gpu.index)]
        shares = [float(flags(each)["--gpu-memory-utilization"]) for each in on_it]
        assert sum(shares) < 0.95 and all("--kv-cache-memory-bytes" in flags(x) for x in on_it)
    halves = placed(8, "inference.replicas=4", "inference.tensor_parallel=1", cores=96)
    assert placement.throughput.tokens_per_second > 1.6 * halves.throughput.tokens_per_second
    sized = placed(2, "inference.args=['--gpu-memory-utilization=0.2']")
    assert len(sized.replicas) == 1 < len(placed(2).replicas)


@pytest.mark.parametrize("name", ["distill-1.5b", "qwen3-8b", "qwen3-30b-a3b"])
def test_no_split_that_a_user_could_set_is_clearly_faster_than_the_chosen_one(placed, name):
    def speed(*overrides):
        placement = placed(8, *overrides, model=shape(name, 4096), cores=96)
        return placement.throughput.tokens_per_second if placement.fits else 0

    by_hand = [
        speed(f"learner.ranks={8 - sets * width}", f"inference.replicas={sets * each}", given)
        for width, given in ((n, f"inference.tensor_parallel={n}") for n in (1, 2, 4))
        for sets in range(1, 7 // width + 1)
        for each in (1, 2, 3)
    ]
    assert speed() >= 0.96 * max(by_hand) > 0


def test_hundreds_of_gpus_take_no_more_tries_than_a_few_dozen(placed, monkeypatch):
    tries, fit = [], Fitter.fit
    monkeypatch.setattr(Fitter, "fit", lambda *given: tries.append(given) or fit(*given))
    assert placed(512, model=shape("qwen3-32b", 8192), cores=4096).fits
    assert len(tries) < 300


def test_servers_on_a_shared_card_are_limited_by_cores_and_by_memory(placed):
    assert len(placed(1, cores=6).replicas) == 2
    assert len(placed(1, cores=2).replicas) == 1
    fixed = "learner.activation_checkpointing=false", "learner.offload_optimizer=false"
    assert len(placed(1, *fixed, memory=60 * GIB).replicas) == 1


def test_each_rank_on_a_shared_card_takes_memory_from_the_servers(placed):
    fixed = "learner.gpus=[0]", "inference.replicas=1", "learner.activation_checkpointing=true"
    one, two = (placed(1, *fixed, f"learner.ranks={ranks}") for ranks in (1, 2))
    assert cache_bytes(two) < cache_bytes(one)
    assert "NCCL_HOSTID" in learner(two).environment
    assert "NCCL_HOSTID" not in learner(one).environment


def test_nccl_takes_the_processes_on_a_shared_card_for_separate_hosts(placed):
    placement = placed(1, "inference.transport=nccl")
    peers = [services.syncer(placement), *servers(placement)]
    assert len({each.environment["NCCL_HOSTID"] for each in peers}) == len(peers) > 2


def savings(placement):
    return (
        placement.config.learner.activation_checkpointing,
        placement.config.learner.offload_optimizer,
    )


@pytest.mark.parametrize(
    ("name", "offloads"), [("qwen3-0.6b", False), ("qwen3-8b", False), ("qwen3-32b", True)]
)
def test_memory_is_saved_only_as_far_as_the_model_needs(placed, name, offloads):
    model, split = shape(name), f"learner.ranks={6 if offloads else 4}"
    placement = placed(8, split, model=model)
    layers = placement.config.learner.recomputed_layers(model.layers)
    assert placement.fits and placement.config.learner.offload_optimizer is offloads
    if name == "qwen3-0.6b":
        assert savings(placement) == (False, False)
    else:
        fewer = f"learner.activation_checkpointing={layers - 3}"
        same = f"learner.offload_optimizer={str(offloads).lower()}"
        width = f"inference.tensor_parallel={placement.config.inference.tensor_parallel}"
        assert layers > 3 and not placed(8, split, fewer, same, width, model=model).fits


def test_the_8b_recipe_recomputes_few_enough_layers_for_53_gflop_a_token(placed):
    model = shape("qwen3-8b", 10240)
    placement = placed(8, config=RECIPES / "qwen3-8b.toml", model=model)
    layers = placement.config.learner.recomputed_layers(model.layers)
    weights = model.layers * model.layer_parameters + model.vocabulary * model.hidden
    assert placement.fits and 6 * weights + 2 * layers * model.layer_parameters <= 53e9


def test_what_the_user_set_stays_even_if_it_does_not_fit(placed):
    settings = "learner.activation_checkpointing=false", "learner.offload_optimizer=false"
    placement = placed(8, *settings, "inference.tensor_parallel=4", model=shape("qwen3-32b"))
    assert not placement.fits and savings(placement) == (False, False)
    assert placement.config.inference.tensor_parallel == 4


def test_servers_are_widened_where_that_buys_cache_unless_the_user_said_otherwise(placed):
    def width(model, *overrides):
        return placed(8, *overrides, model=model).config.inference.tensor_parallel

    large = shape("qwen3-32b", 4096)
    assert width(large) == 2 and width(DISTILL_15B) == 1
    assert width(large, "inference.tensor_parallel=1") == 1


def test_a_sequence_past_the_token_budget_is_counted_if_the_config_allows_for_one(placed):
    def fits(*overrides):
        settings = "learner.activation_checkpointing=false", "learner.ranks=4", *overrides
        return placed(8, *settings, model=shape("qwen3-4b", 40960)).fits

    assert fits(), "the model's own limit says nothing of the run's sequences"
    assert not fits("model.max_length=32768")
    assert not fits("rollout.max_tokens=30000")
    assert not fits("rollout.workflow=tools")
    assert fits("rollout.workflow=tools", "rollout.max_episode_tokens=4096")


def test_the_syncer_is_counted_where_it_runs_and_does_not_grow_with_the_model(placed):
    four = "inference.replicas=4", "inference.tensor_parallel=1"
    small, large = (placed(8, *four, model=shape(name)) for name in ("qwen3-0.6b", "qwen3-14b"))
    for placement in (small, large):
        holders = [str(gpu.index) for gpu, parts in placement.memory.items() if "syncer" in parts]
        assert holders == [devices(services.syncer(placement))]
    first = small.learner_gpus[0]
    assert small.memory[first]["syncer"] == large.memory[first]["syncer"] > GIB
    several = placed(8, "learner.ranks=4", model=shape("qwen3-0.6b"), cores=96)
    further = len(several.replicas) - 4
    assert several.memory[first]["syncer"] - small.memory[first]["syncer"] == further * GIB / 2 > 0


def test_a_learner_whose_servers_join_later_keeps_room_to_send_them_weights(placed):
    def syncer(placement):
        return placement.memory[placement.learner_gpus[0]]["syncer"]

    assert syncer(placed(4, "inference.replicas=0")) == syncer(placed(9, "inference.replicas=8"))


def test_the_final_export_has_room_beside_servers_that_have_woken(placed):
    placement = placed(8, "inference.sleep=true", model=shape("qwen3-8b"))
    embeddings_and_head = 2 * 4 * 151936 * 4096
    for parts in placement.memory.values():
        assert "KV cache" in parts and parts["gathered weights"] >= embeddings_and_head


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-32b", "qwen3.5-9b"])
def test_a_server_with_its_own_gpus_leaves_room_for_arriving_weights(placed, name):
    model = shape(name)
    placement = placed(8, model=model)
    count = len(placement.replicas) * len(placement.replicas[0].gpus) // len(placement.server_gpus)
    for server in servers(placement):
        left = (1 / count - float(flags(server)["--gpu-memory-utilization"])) * H100
        assert left > GIB / 2 + 2 * 2 * model.vocabulary * model.hidden


def test_a_small_model_on_a_24_gb_card_has_a_cache_for_many_sequences(placed):
    placement = placed(1, model=QWEN3_06B, memory=24 * GIB)
    assert placement.fits and placement.config.learner.activation_checkpointing
    assert cache_bytes(placement) > 30_000 * (2 * 28 * 8 * 128 * 2)


def test_a_server_gets_a_cache_for_one_sequence_even_where_that_does_not_fit(placed):
    placement = placed(1, model=QWEN3_4B, memory=24 * GIB)
    assert not placement.fits and len(placement.replicas) == 1
    assert cache_bytes(placement) >= 10240 * (2 * 36 * 8 * 128 * 2)


@pytest.mark.parametrize("gpus", [0, 1, 2])
def test_vllm_serves_the_language_model_alone(placed, gpus):
    for server in servers(placed(gpus)):
        assert "--language-model-only" in flags(server)


@pytest.mark.parametrize("name", on_gpus.CASES)
def test_the_cases_for_real_gpus_fit_and_get_their_transport(placed, tmp_path, tiny_model, name):
    case = on_gpus.CASES[name]
    config = tiny_config(tmp_path, tiny_model, **on_gpus.sections(name, sys.executable))
    model = inspect_model(load_config(config).model)
    gpus = max(case.least_gpus, on_gpus.GPUS)
    placement = placed(gpus, config=config, model=model, memory=24 * GIB)
    assert placement.fits and placement.config.inference.transport in case.transports
    assert len(servers(placement)) == case.inference.get("replicas", len(placement.replicas))


def test_sleeping_servers_share_every_gpu_and_get_the_memory_of_a_step(placed):
    asleep, awake = (
        placed(2, "learner.ranks=2", "inference.replicas=2", f"inference.sleep={sleep}")
        for sleep in ("true", "false")
    )
    assert cache_bytes(asleep) > cache_bytes(awake)
    placement = placed(1, "inference.sleep=true", model=QWEN3_4B)
    assert placement.config.learner.run_ahead == 0
    assert all("--enable-sleep-mode" in flags(server) for server in servers(placement))
    assert placement.fits
    trains, serves, transport = layout(placed(4, "inference.sleep=true"))
    assert (trains, set(serves), transport) == ("0,1,2,3", set("0123"), "ipc")


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        (4, ["learner.gpus=[4]"], "learner.gpus names GPU 4, but 4 are visible"),
        (0, ["inference.gpus=[0]"], "inference.gpus names GPU 0, but 0 are visible"),
        (4, ["inference.gpus=[1, 1]"], "inference.gpus names a GPU twice"),
        (2, ["learner.ranks=3"], "learner.ranks is 3, but 2 GPUs"),
        (2, ["inference.tensor_parallel=4"], "tensor_parallel is 4, past the 2 GPUs"),
        (4, ["inference.tensor_parallel=2", "inference.gpus=[0, 1, 2]"], "must be a multiple"),
        (8, ["inference.tensor_parallel=5"], "must divide the model's 12 attention heads"),
        (2, ["inference.args=['--max-num-seqs', 'many']"], "--max-num-seqs needs a number"),
        (2, ["inference.tensor_parallel=2", "inference.engine=embedded"], "needs vLLM"),
        (0, ["inference.transport=nccl"], "needs GPUs and vLLM"),
        (2, ["learner.lora_rank=8", "inference.transport=nccl"], "from a folder"),
        (1, ["inference.host=0.0.0.0"], "must stay 127.0.0.1"),
    ],
)
def test_an_impossible_placement_is_refused_with_its_key(placed, gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        servers(placed(gpus, *overrides))


@pytest.fixture
def visible(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    rows = "".join(f"echo '{i}, GPU-{name}-1234, 81559'\n" for i, name in enumerate("abcd"))
    program.write_text(f"#!/bin/sh\n{rows}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def visible(setting):
        if setting is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        return visible_gpus()

    return visible


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2, 3]),
        ("3, 1", [3, 1]),
        ("GPU-c,GPU-a-1234", [2, 0]),
        ("", []),
        ("0,2,-1,1", [0, 2]),
        ("7,0", []),
        ("GPU-", []),
    ],
)
def test_visible_gpus_are_those_that_cuda_would_see(visible, setting, indices):
    assert visible(setting) == [Gpu(index, H100) for index in indices]


@pytest.mark.parametrize(("setting", "message"), [("1,GPU-b", "twice"), ("MIG-abc", "MIG")])
def test_devices_that_cannot_be_placed_do_not_become_a_run_on_the_cpu(visible, setting, message):
    with pytest.raises(InputError, match=message):
        visible(setting)
