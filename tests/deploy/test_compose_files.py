import re
from pathlib import Path

import pytest

from rollstream.cli import parser
from rollstream.common.config_files import load_config
from rollstream.launch.planning import Plan, plan_serving
from rollstream.launch.services import syncer
from rollstream.learner.sync.snapshots import MOST_SLOTS
from rollstream.planner import GIB, Gpu
from tests.deploy.compose import CONFIG, OVERRIDES, program, resolve, settings_of
from tests.support.manual import PAGES, ROOT, commands, shell

ROLES = ("learner", "vllm", "rollout", "scorer", "dashboard")
SANDBOX = ["seccomp=deploy/seccomp.json", "apparmor=unconfined"]


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    return {flavour: resolve(tmp_path_factory.mktemp(flavour), flavour) for flavour in OVERRIDES}


@pytest.fixture(params=OVERRIDES)
def services(stacks, request):
    return stacks[request.param]


def placed(service, gpus, model):
    config = load_config(CONFIG, [*settings_of(service["command"]), f"model.path={model}"])
    visible = [Gpu(index, 80 * GIB) for index in range(gpus)]
    if "serve" in service["command"]:
        return plan_serving(config, visible, cores=16)
    return Plan(config, visible, cores=16).accepted()


def indices(gpus):
    return [gpu.index for gpu in gpus]


def seconds(duration):
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([hms])", duration))


def test_only_redis_the_dashboard_and_tinker_are_published_and_only_on_loopback(services):
    published = {
        name: [port["host_ip"] for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }
    assert published == {name: ["127.0.0.1"] for name in ("redis", "dashboard", "tinker")}


def test_no_service_shares_more_with_the_host_than_the_project(services):
    for name in services.keys() - {"image"}:
        service = services[name]
        assert "host" not in (service.get(key) for key in ("network_mode", "pid", "ipc"))
        assert not service.get("privileged") and not service.get("cap_add")
        options = SANDBOX if name in ("learner", "rollout", "scorer", "cli") else []
        assert service["security_opt"] == ["no-new-privileges:true", *options]
        writable = [each for each in service.get("volumes", []) if not each.get("read_only")]
        assert {each["target"] for each in writable if each["type"] == "bind"} <= {"/project"}


def test_every_role_has_the_same_image_project_and_cache(services):
    assert [name for name in services if "build" in services[name]] == ["image"]
    for name in (*ROLES, "cli", "tinker"):
        service = services[name]
        assert (service["image"], service["pull_policy"]) == (services["image"]["image"], "never")
        assert "image" in service["depends_on"]
        assert service["volumes"] == services["learner"]["volumes"]
    project, cache = services["learner"]["volumes"]
    assert Path(project["source"]).parts[-2:] == CONFIG.parent.parts[-2:]
    assert project in services["redis"]["volumes"]
    assert f"HOME={cache['target']}" in (ROOT / "Dockerfile").read_text()


def test_every_role_has_a_real_command_a_health_check_and_a_restart_policy(services):
    for name in ROLES:
        parser().parse_args(services[name]["command"][1:])
        assert services[name]["healthcheck"]["test"]
        restart = services[name]["restart"].partition(":")[0]
        assert restart == ("on-failure" if name == "learner" else "unless-stopped")


def test_tinker_starts_only_on_request_with_a_run_of_its_own(services):
    tinker = services["tinker"]
    assert (tinker["profiles"], tinker["depends_on"].keys()) == (["tinker"], {"image", "redis"})
    config = load_config(CONFIG.with_name(parser().parse_args(tinker["command"][1:]).config))
    assert config.run.name != load_config(CONFIG).run.name


def test_nothing_stands_in_the_way_of_scaling(services):
    for name in ("vllm", "rollout", "scorer"):
        assert not {"container_name", "hostname", "ports"} & services[name].keys()


def test_stopping_leaves_time_to_drain_and_to_checkpoint(services):
    config = load_config(CONFIG)
    assert seconds(services["learner"]["stop_grace_period"]) > config.learner.timeout
    for name in ("vllm", "rollout", "scorer"):
        assert seconds(services[name]["stop_grace_period"]) > config.run.drain_timeout
    assert {"vllm", "scorer"} <= services["rollout"]["depends_on"].keys()


def test_the_manuals_commands_have_real_flags_and_services(stacks):
    typed = [each.partition("docker compose ")[2] for each in commands(*PAGES)]
    for arguments in filter(None, typed):
        # Compose refuses an unknown flag before it prints its help, and needs no engine for that.
        flags = re.split(r" (?:cli|vllm)\b(?!=)", arguments)[0]
        assert "Usage:" in shell(f"{program()} {flags} --help", ROOT)
    named = re.findall(r"(?:--scale|--rm|--no-deps) (\w+)", " ".join(typed))
    assert named and set(named) <= stacks["two-gpus"].keys()


def test_the_gpu_image_is_built_on_the_supported_vllm(stacks):
    version = re.search(r'"vllm==(.*?)"', (ROOT / "pyproject.toml").read_text())[1]
    image = f"vllm/vllm-openai:v{version}"
    assert stacks["two-gpus"]["image"]["build"]["args"] == {"BASE_IMAGE": image}
    assert f"ARG BASE_IMAGE={image}\n" in (ROOT / "Dockerfile").read_text()


def test_nccl_between_containers_has_the_shared_namespaces_that_nvlink_needs(
    stacks, monkeypatch, tiny_model
):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    for name in ("learner", "vllm"):
        service = stacks["two-gpus"][name]
        placement = placed(service, gpus=2, model=tiny_model)
        inference = placement.config.inference
        assert (inference.transport, inference.host) == ("nccl", "0.0.0.0")
        assert "NCCL_SOCKET_IFNAME" not in syncer(placement).environment | service["environment"]
        assert (indices(placement.server_gpus), indices(placement.learner_gpus)) == ([0], [1])
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == -1
        assert service["network_mode"] == service["pid"] == service["ipc"] == "service:pod"
        assert "NCCL_HOSTID" not in syncer(placement).environment | service["environment"]
    snapshot_of_8b = 2 * 8.2e9
    assert int(stacks["two-gpus"]["pod"]["shm_size"]) > MOST_SLOTS * snapshot_of_8b


def test_ipc_shares_namespaces_and_keeps_the_server_on_loopback(stacks, tiny_model):
    services = stacks["one-gpu"]
    for name in ("learner", "vllm"):
        placement = placed(services[name], gpus=2, model=tiny_model)
        inference = placement.config.inference
        assert (inference.transport, inference.host) == ("ipc", "127.0.0.1")
        assert indices(placement.server_gpus) == indices(placement.learner_gpus) == [0]
        assert services[name]["ipc"] == "service:pod"
    for name in ("learner", "vllm", "rollout"):
        assert services[name]["network_mode"] == services[name]["pid"] == "service:pod"
    assert "network_mode" not in services["scorer"]
    assert services["pod"]["ipc"] == "shareable"
    assert services["pod"] == stacks["two-gpus"]["pod"]


def test_the_cpu_file_asks_for_no_gpu(stacks):
    assert "pod" not in stacks["cpu"]
    assert stacks["cpu"]["image"]["image"] != stacks["two-gpus"]["image"]["image"]
    assert stacks["cpu"]["vllm"]["depends_on"].keys() == {"image", "redis", "learner"}
    assert stacks["cpu"]["learner"]["depends_on"].keys() == {"image", "redis"}
    for service in stacks["cpu"].values():
        assert not {"deploy", "network_mode", "pid", "ipc"} & service.keys()
        assert "vllm" not in service.get("build", {}).get("args", {}).get("BASE_IMAGE", "")


def test_dotenv_sets_gpus_token_and_project(tmp_path, tiny_model):
    settings = {"INFERENCE_GPUS": "0,1", "LEARNER_GPUS": "2,3,4", "HF_TOKEN": "hf_example"}
    services = resolve(tmp_path, "two-gpus", ROLLSTREAM_PROJECT="/srv/mine", **settings)
    for name in ("learner", "vllm"):
        placement = placed(services[name], gpus=8, model=tiny_model)
        assert indices(placement.server_gpus) == [0, 1]
        assert indices(placement.learner_gpus) == [2, 3, 4]
    for name in ROLES:
        assert services[name]["environment"]["HF_TOKEN"] == "hf_example"
        assert services[name]["volumes"][0]["source"] == "/srv/mine"


def test_the_example_dotenv_shows_every_variable_with_its_default():
    example = dict(re.findall(r"^#(\w+)=(.*)", (ROOT / ".env.example").read_text(), re.M))
    files = "".join(file.read_text() for file in ROOT.glob("docker-compose*.yml"))
    assert set(re.findall(r"\$\{(\w+):-(.*?)\}", files)) <= set(example.items())
