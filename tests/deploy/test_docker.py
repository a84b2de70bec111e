"""The Compose files under a real Docker engine, on stand-ins for the base images."""

import asyncio
import hashlib
import json
import os
import re
import shlex
import shutil
import stat
import zipfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import mean
from urllib.request import urlopen

import pytest
import redis

from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import connect
from tests.deploy.compose import resolve
from tests.deploy.docker import Engine, Stack
from tests.support.manual import ROOT, shown
from tests.support.needs import missing
from tests.support.receiver import over_gloo
from tests.support.runs import JOINED, read_jsonl, tiny_config
from tests.support.strangers import status_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

OWNER = "4321:8765"
ROLES = ("learner", "vllm", "rollout", "scorer", "dashboard")
# Compose names a project, and so its image, after its folder.
CLONE, IMAGE = "clone", "clone-cpu"
GROUPS_PER_STEP, GROUP_SIZE = 16, 8
REWARD = """
import os, time
from extra import is_same

def counted(completion, answer, number, licence):
    while os.path.exists("hold"):
        time.sleep(0.05)
    with open("scored", "a") as file:
        print(number, file=file)
    return float(is_same(completion.strip(), answer))
"""
ENQUEUE = """
import json, sys, rollstream
rollstream.enqueue("examples/project/config.toml", map(json.loads, open(sys.argv[1])))
"""
# Prints the status of each request, or the answer of Redis.
STRANGER = """
import http.client, socket, sys
redis = socket.create_connection(("redis", 6379))
redis.sendall(b"KEYS *\\r\\n")
print(redis.recv(100).split()[0].decode())
for request in sys.argv[1:]:
    method, url, *secret = request.split()
    address, _, path = url.removeprefix("http://").partition("/")
    connection = http.client.HTTPConnection(address)
    headers = {"Authorization": f"Bearer {each}" for each in secret}
    connection.request(method, f"/{path}", headers=headers)
    print(connection.getresponse().status)
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = os.environ.get("ROLLSTREAM_TEST_DOCKER")
    if not folder or os.geteuid():
        missing("root, and the folder of .ci/docker.sh, named by ROLLSTREAM_TEST_DOCKER")
    with closing(Engine(Path(folder), tmp_path_factory.mktemp("engine") / "log")) as engine:
        engine.wait_until_up()
        yield engine


@pytest.fixture
def stack(engine, tmp_path):
    with closing(Stack(engine, tmp_path / CLONE)) as stack:
        yield stack


@pytest.fixture
def built(stack):
    """A stack whose image exists. After the first test, all its layers are in Docker's cache."""
    stack.shell("docker compose build")
    return stack


def write_wheel(folder, version, code):
    info, file = f"extra-{version}.dist-info", folder / f"extra-{version}-py3-none-any.whl"
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr("extra.py", code)
        metadata = f"Metadata-Version: 2.1\nName: extra\nVersion: {version}"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    (folder / "requirements.txt").write_text(file.name)
    return file


class FedRun:
    """A run of the copy task that trains for as long as it is fed."""

    def __init__(self, stack, model, **sections):
        self.stack, self.enqueued, project = stack, 0, stack.project
        shutil.copytree(model, project / "tiny")
        counted = {"fn": "reward.py:counted", "kwargs": {"licence": "marlin"}}
        tiny_config(
            project,
            "tiny",
            run={"name": "fed"},
            data={"train": []},
            reward={"fn": {"counted": counted}, "timeout": 300},
            learner={"filter_zero_variance": False},
            **sections,
        ).rename(project / "config.toml")
        (project / "reward.py").write_text(REWARD)
        write_wheel(project, 1, "from operator import eq as is_same")
        self.rows = read_jsonl(project / "train.jsonl")

    def write(self, steps):
        """Puts the rows for so many more steps into more.jsonl."""
        numbers = range(self.enqueued, self.enqueued + steps * GROUPS_PER_STEP)
        lines = "".join(json.dumps(self.rows[n] | {"number": n}) + "\n" for n in numbers)
        for folder in (self.stack.clone, self.stack.project):
            (folder / "more.jsonl").write_text(lines)
        self.enqueued += len(numbers)

    def feed(self, steps):
        self.write(steps)
        self.stack.python(ENQUEUE, "more.jsonl", ROLLSTREAM_REDIS_URL=self.stack.redis_url)

    def hold(self, steps):
        """Feeds it, and keeps groups in flight until `catch_up`."""
        (self.stack.project / "hold").touch()
        self.feed(steps)
        self.stack.wait(lambda: self.stack.status().queue.scoring)

    def catch_up(self, servers=1):
        def is_served():
            ready = [each for each in self.stack.status().servers if each.state == "ready"]
            return [each.weights.label.version for each in ready] == [step] * servers

        (self.stack.project / "hold").unlink(missing_ok=True)
        step = self.enqueued // GROUPS_PER_STEP
        self.stack.wait(lambda: any(each["step"] == step for each in self.stack.metrics()))
        self.stack.wait(is_served)

    def finish(self):
        self.stack.shell("docker compose run --rm cli rollstream enqueue config.toml --close")
        self.stack.wait_for_end()
        audit = self.stack.audit()
        assert audit["trained"] == audit["enqueued"] == self.enqueued


def assert_closed_to_strangers(stack):
    async def servers():
        async with connect(stack.redis_url, "fed") as store:
            return [each for each in await Registry(store).processes() if each.role == "server"]

    listening = stack.shell("ss --no-header --listening --tcp --udp --numeric").splitlines()
    assert {line.split()[4] for line in listening} == {"127.0.0.1:6390", "127.0.0.1:8400"}
    [server] = stack.engine.call(asyncio.run, servers())
    routes = ("GET /health", "GET /v1/models", "POST /inference/v1/generate", "POST /pause")
    requests = [each.replace(" ", f" {server.url}") for each in routes]
    requests += [f"{requests[0]} {'0' * 64}", "GET http://dashboard:8400/"]
    requests += [f"{requests[0]} {server.secret}"]
    command = shlex.join([IMAGE, "-c", STRANGER, *requests])
    answers = stack.shell(f"docker run --rm --net {CLONE}_default --entrypoint python3 {command}")
    assert answers.split() == ["-NOAUTH", *["401"] * 5, "403", "200"]


def test_a_first_up_builds_one_image_trains_the_example_and_ends_its_servers(stack, tiny_model):
    """The tiny model takes the place of the example's."""
    config = stack.project / "config.toml"
    shutil.copytree(tiny_model, stack.project / "tiny")
    (stack.project / "tiny/chat_template.jinja").write_text(JOINED)
    config.write_text(re.sub(r'path = ".*"', 'path = "tiny"', config.read_text()))
    stack.set(DASHBOARD_PORT=8411)
    stack.shell(f"docker rmi --force --no-prune {IMAGE} {CLONE}-gpu")
    before = stack.engine.images()

    output = stack.shell(shown("docker compose up") + " --detach")
    assert output.count("Successfully built") == 1
    logs = shown("docker compose logs dashboard")
    url = stack.wait(lambda: re.search(r"Dashboard: (\S+)", stack.shell(logs)))[1]
    assert url.startswith("http://127.0.0.1:8411/")
    assert b"Rollstream" in stack.engine.call(lambda: urlopen(url).read())
    stack.wait_for_end()

    audit, folder = stack.audit(), stack.project / "runs/sums"
    assert audit["trained"] > 0 and audit["pending"] == audit["failed"] == 0
    assert audit["enqueued"] == 2 * len(read_jsonl(stack.project / "train.jsonl"))
    assert (folder / "model/model.safetensors").exists()
    assert "sums: finished" in stack.shell(shown("docker compose run --rm cli rollstream status"))
    assert stack.engine.images() - before == {IMAGE}
    assert len({each["Image"] for each in stack.containers(" ".join(ROLES))}) == 1

    stack.wait(lambda: "stay down" in stack.logs("vllm"))
    assert "rollstream.embedded" not in stack.processes("vllm")
    check = "docker compose exec -T vllm sh /opt/rollstream/deploy/entrypoint.sh health"
    stack.shell(f"{check} server")
    assert "No heartbeat" in stack.shell(f"{check} learner", fails=True)

    config.write_text(config.read_text().replace("epochs = 2", "epochs = 3"))
    stack.shell(shown("docker compose up -d"))
    stack.wait_for_end()
    assert stack.audit()["enqueued"] == audit["enqueued"] * 3 // 2
    stack.wait(lambda: stack.logs("vllm").count("stay down") == 2)
    stack.shell("docker compose stop vllm")
    assert stack.state("vllm")["ExitCode"] == 0


def test_a_new_source_file_rebuilds_only_the_last_layer_and_no_secret_enters(built):
    stack = built
    private = [
        *(".venv/lib/private", "runs/a/private", "examples/project/.rollstream/private"),
        *("private.key", "deploy/private.key", "rollstream/.env", "workers/runs/a/private"),
    ]
    for name in private:
        (stack.clone / name).parent.mkdir(parents=True, exist_ok=True)
        (stack.clone / name).write_text("private-9f3e")
    stack.set(HF_TOKEN="private-9f3e")
    (stack.clone / "pipeline/added.py").write_text(f"print({str(stack.clone)!r})")
    steps = re.split(r"(?m)^Step \S+ : ", stack.shell("docker compose build"))[1:]
    new = [each for each in steps if each.startswith("RUN") and "Using cache" not in each]
    assert len(new) == 1 and "--no-deps" in new[0]

    inside = f"docker run --rm {IMAGE}"
    assert stack.shell(f"{inside} python3 -m rollstream.pipeline.added") == f"{stack.clone}\n"
    folders = "/opt /project /usr/local/lib/python3*/*/rollstream*"
    assert stack.shell(f"{inside} sh -c 'grep -rl private-9f3e {folders}'", fails=True) == ""
    assert "private-9f3e" not in stack.shell(f"docker inspect {IMAGE}")
    stack.shell(f"docker rmi {IMAGE}")


def test_the_cpu_file_learns_through_scaling_crashes_and_a_down(built, tiny_model):
    stack, run = built, FedRun(built, tiny_model, rollout={"concurrency": 8})
    stack.give_to(OWNER)
    stack.shell("docker compose up -d --wait")
    assert "waits for `rollstream enqueue`" in stack.logs("learner")
    assert stack.status().waiting_on.startswith("prompts")
    assert_closed_to_strangers(stack)

    run.write(2)
    on_host = shown("export ROLLSTREAM_REDIS_URL=$("), shown("rollstream enqueue examples/")
    assert "Enqueued 32 tasks" in stack.shell("\n".join(on_host))
    url = stack.redis_url
    run.write(2)
    stack.shell(shown("docker compose run --rm cli rollstream enqueue"))
    run.catch_up()

    stack.shell(shown("docker compose up -d --no-recreate --scale") + " --scale vllm=2")
    counts = {"server": 2, "rollout": 2, "scorer": 2, "learner": 1, "syncer": 1}
    stack.wait(lambda: Counter(each.role for each in stack.status().processes) == counts)
    run.catch_up(servers=2)
    run.hold(8)
    stack.wait(lambda: stack.status().queue.leased == 16)
    stack.shell(f"docker kill --signal TERM {CLONE}-rollout-2")
    stack.wait(lambda: re.search("Draining [1-9]", stack.logs("rollout")))
    (stack.project / "hold").unlink()
    stack.shell("docker compose up -d --no-recreate --scale rollout=1 --scale vllm=1")
    run.catch_up()
    scored = Counter((stack.project / "scored").read_text().split())
    assert scored == {str(number): GROUP_SIZE for number in range(run.enqueued)}

    for service in ("redis", *ROLES):
        run.hold(4)
        stack.crash(service)
        run.catch_up()

    run.hold(30)
    (stack.project / "hold").unlink()
    stack.shell(shown("docker compose down"))
    assert stack.metrics()[-1]["step"] < run.enqueued // GROUPS_PER_STEP
    stack.shell("docker compose up -d")
    run.catch_up()
    assert "Resuming" in stack.logs("learner") and stack.redis_url == url
    run.finish()

    rewards = [each["reward_mean"] for each in stack.metrics()]
    assert mean(rewards[:5]) < 0.3 and mean(rewards[-5:]) > 0.6
    outputs = [each.lstat() for each in stack.project.glob("runs/**/*")]
    assert {f"{each.st_uid}:{each.st_gid}" for each in outputs} == {OWNER}
    assert stat.S_IMODE((stack.project / ".rollstream").stat().st_mode) == 0o700
    assert (stack.project / ".rollstream/rollstream/digest-key").exists()
    wanted = {"appendonly": "yes", "maxmemory-policy": "noeviction", "lua-time-limit": "600000"}
    client = redis.Redis.from_url(url, decode_responses=True)
    assert stack.engine.call(client.config_get, *wanted) == wanted


def test_in_the_gpu_files_layout_the_learner_and_vllm_each_restart_alone(
    stack, tiny_model, vllm_command, tmp_path
):
    """vLLM's CPU build is mounted into its container, in place of the base image's vLLM."""
    inference = over_gloo(vllm_command) | {"env": {"PYTHONPATH": "/project"}}
    run = FedRun(stack, tiny_model, inference=inference)
    shutil.copy(ROOT / "vllm-cpu/plugins/over_gloo.py", stack.project)
    stack.set(COMPOSE_FILE="docker-compose.yml:no-devices.yml")
    services = resolve(tmp_path / "resolved", "two-gpus")
    on_cpus = ["--set=inference.transport=gloo", "--set=inference.gpus=[]", "--set=learner.gpus=[]"]
    environment = Path(vllm_command).parents[1]
    (stack.clone / "no-devices.yml").write_text(
        "services:\n"
        + "".join(
            f"  {name}:\n"
            f"    deploy: !reset null\n"
            # Unlimited pinned memory, which is for the devices, and more than CI's root may grant.
            f"    ulimits: !reset null\n"
            f"    command: {[*services[name]['command'], *on_cpus]}\n"
            f"    volumes: ['{environment}:{environment}']\n"
            for name in ("learner", "vllm")
        )
    )
    # The stand-in has no torch, and with this argument the layers are those of the CPU file.
    index = resolve(tmp_path / "resolved", "cpu")["image"]["build"]["args"]["TORCH_INDEX"]
    stack.shell(f"docker compose build --build-arg TORCH_INDEX={index}")
    stack.shell("docker compose up -d")
    stack.wait(lambda: "waits for" in stack.logs("learner"))
    run.feed(3)
    run.catch_up()
    assert_closed_to_strangers(stack)
    shared = "readlink /proc/self/ns/net /proc/self/ns/pid /proc/self/ns/ipc; hostname; ls /dev/shm"
    seen = {
        name: stack.shell(f"docker compose exec -T {name} sh -c '{shared}'")
        for name in ("pod", "learner", "vllm", "scorer")
    }
    assert seen["pod"] == seen["learner"] == seen["vllm"]
    assert "rollstream" in seen["pod"] and not set(seen["pod"].split()) & set(
        seen["scorer"].split()
    )

    for service, role, other in (("learner", "learner", "server"), ("vllm", "server", "learner")):
        before = {each.role: each.pid for each in stack.status().processes}
        run.hold(2)
        stack.crash(service)
        run.catch_up()
        after = {each.role: each.pid for each in stack.status().processes}
        assert after[role] != before[role] and after[other] == before[other]
    restarts = [each["RestartCount"] for each in stack.containers("pod learner vllm")]
    assert sorted(restarts) == [0, 1, 1]

    assert f"{vllm_command} serve" in stack.processes("pod")
    run.finish()
    stack.wait(lambda: "stay down" in stack.logs("vllm"))
    assert not re.search(f"{vllm_command} serve|VLLM::", stack.processes("pod"))

    # In the real image, the Dockerfile installs into vLLM's environment, and must replace nothing.
    [needs] = re.findall(r"-r pyproject.toml.*", (ROOT / "Dockerfile").read_text())
    install = f"uv pip install --dry-run --python {environment}/bin/python {needs}"
    changes = stack.shell(f"docker compose exec -T --workdir /opt/rollstream vllm {install}")
    assert " + arq==" in changes and "\n - " not in changes


TINKER_CLIENT = """
import subprocess, sys, tinker
service = tinker.ServiceClient(base_url=sys.argv[1], api_key="tml-of-the-stack")
client = service.create_lora_training_client("/project/tiny", rank=2).result()
prompt = tinker.ModelInput.from_ints([2, 3])
inputs = {"target_tokens": [3, 4], "weights": [1.0, 1.0]}
data = [tinker.Datum(model_input=prompt, loss_fn_inputs=inputs)]
untrained = client.forward_backward(data, "cross_entropy").result().metrics
client.optim_step(tinker.AdamParams(learning_rate=0.01))
trained = client.forward(data, "cross_entropy").result().metrics
assert trained["loss:sum"] < untrained["loss:sum"]
subprocess.run(sys.argv[2], shell=True, check=True)
assert client.forward(data, "cross_entropy").result().metrics == trained
sampler = client.save_weights_and_get_sampling_client()
print(len(sampler.sample(prompt, 2, tinker.SamplingParams(max_tokens=3)).result().sequences))
service.close("success").result()
"""


def test_the_tinker_profile_serves_the_sdk_through_a_restart(built, tiny_model):
    stack = built
    shutil.copytree(tiny_model, stack.project / "tiny")
    (stack.project / "tinker.toml").write_text('model.path = "tiny"')
    stack.set(TINKER_API_KEY="tml-of-the-stack", TINKER_PORT=8511)
    stack.give_to(OWNER)
    stack.shell(shown("docker compose up -d tinker"))
    url = stack.wait(lambda: re.search(r"TINKER_BASE_URL=(\S+)", stack.logs("tinker")))[1]
    assert url == "http://127.0.0.1:8511"
    assert sorted(stack.shell("docker compose ps --services").split()) == ["redis", "tinker"]
    assert stack.engine.call(status_of, f"{url}/api/v1/get_server_capabilities") == 401
    restart = f"docker restart --time 0 {CLONE}-tinker-1"
    assert stack.python(TINKER_CLIENT, url, restart).endswith("\n2\n")
    stack.wait(lambda: stack.is_healthy("tinker"))
    stack.shell("docker compose stop tinker")
    assert stack.state("tinker")["ExitCode"] == 0
    stack.shell(shown("docker compose --profile tinker down"))
    assert stack.shell("docker ps --all --quiet") == ""


PYTHON_TOOL = """
import asyncio
from rollstream.rollout.workflows.tools import Sandbox, python_tool
print(asyncio.run(python_tool(Sandbox())("import os; print(6 * 7, os.path.exists('/project'))")))
"""


@pytest.mark.parametrize("owner", ["0:0", OWNER])
def test_the_code_reward_and_the_python_tool_work_as_shipped(built, owner):
    stack = built
    shutil.copytree(ROOT / "examples/code", stack.project, dirs_exist_ok=True)
    stack.give_to(owner)
    kinds = [each["kind"] for each in read_jsonl(stack.project / "replies.jsonl")]
    output = stack.run("scorer", "rollstream", "score", "config.toml", "replies.jsonl")
    rewards = [json.loads(line)["reward"] for line in output.splitlines() if line.startswith("{")]
    assert rewards == [float(kind == "right") for kind in kinds]
    assert stack.run("rollout", "python3", "-c", PYTHON_TOOL) == "42 False\n"


# A user namespace gives every capability, so only the profile can refuse these calls there.
IN_A_NAMESPACE = """
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for result in (
    lambda: libc.sethostname(b"a", 1),
    lambda: libc.setdomainname(b"a", 1),
    lambda: libc.unshare(0x04000000),
    lambda: libc.setns(-1, 0),
    lambda: libc.fsopen(b"tmpfs", 0),
):
    print("done" if result() >= 0 else errno.errorcode[ctypes.get_errno()])
"""


def test_the_seccomp_profile_is_dockers_own_and_only_what_bubblewrap_needs(built):
    def run(profile, *command, **options):
        (built.clone / "profile.json").write_text(json.dumps(profile))
        flags = f"--security-opt seccomp={'profile.json' if profile else 'unconfined'} --user 4321"
        return built.shell(f"docker run --rm {flags} {IMAGE} {shlex.join(command)}", **options)

    profile = json.loads((ROOT / "deploy/seccomp.json").read_text())
    del profile["comment"]
    rules, added = profile["syscalls"][:-2], profile["syscalls"][-2:]
    # Of profiles/seccomp/default.json in Docker 26.1.5.
    theirs = json.dumps(profile | {"syscalls": rules}, sort_keys=True).encode()
    assert hashlib.sha256(theirs).hexdigest().startswith("33207991a16d8ac3c779c6fcdb0fc5c8")

    trial = "from rollstream.sandbox import Sandbox; print(Sandbox().refusal())"
    assert run(profile, "python3", "-c", trial) == "\n"
    for needed in [name for rule in added for name in rule["names"]]:
        rest = [rule | {"names": sorted({*rule["names"]} - {needed})} for rule in added]
        without = profile | {"syscalls": rules + [rule for rule in rest if rule["names"]]}
        assert "The sandbox failed: bwrap" in run(without, "python3", "-c", trial), needed

    inside = shlex.split("bwrap --unshare-all --uid 0 --cap-add ALL --bind / / python3 -c")
    assert run(None, *inside, IN_A_NAMESPACE).split() == [*["done"] * 3, "EBADF", "done"]
    assert run(profile, *inside, IN_A_NAMESPACE).split() == ["done", *["EPERM"] * 4]


def test_requirements_are_installed_once_for_each_version_or_stop_the_start(built):
    stack = built
    stack.give_to(OWNER)
    for version in (1, 2):
        wheel = write_wheel(stack.project, version, f"print({version})")
        assert stack.run("cli", "python3", "-c", "import extra").endswith(f"\n{version}\n")
        wheel.unlink()
    assert stack.run("cli", "sh", "-c", "python3 -c 'import extra'; id -G") == "2\n8765\n"
    (stack.project / "requirements.txt").write_text("absent-1-py3-none-any.whl")
    for _ in range(2):
        output = stack.run("cli", "echo", "started", fails=True)
        assert "absent-1" in output and "started" not in output
