import json
import re
import shutil
import stat
import sys
from collections import Counter
from contextlib import closing

import pytest
import redis

from tests.deploy.compose import CONFIG, LocalStack
from tests.support.manual import shell, shown
from tests.support.runs import read_jsonl, tiny_config
from tests.support.tiny import write_copy_task

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the containers' scripts need Linux"
)

ROWS, GROUP_SIZE, CONCURRENCY = 120, 8, 8
REWARD = """
import os, time

def counted(completion, answer, number):
    while os.path.exists("hold"):
        time.sleep(0.01)
    with open("scored", "a") as file:
        print(number, file=file)
    return float(completion.strip() == answer)
"""


@pytest.fixture
def stack(tmp_path, tiny_model):
    project = tmp_path / "project"
    config = tiny_config(
        project,
        tiny_model,
        rows=ROWS,
        run={"name": "stack"},
        data={"train": []},
        reward={"fn": "reward.py:counted", "timeout": 300},
        rollout={"group_size": GROUP_SIZE, "concurrency": CONCURRENCY},
        # No group is requeued for its age, so a task that is scored twice lost an attempt.
        learner={"groups_per_step": 8},
    )
    (project / "reward.py").write_text(REWARD)
    rows = (project / "train.jsonl").read_text().splitlines()
    lines = [json.dumps(json.loads(row) | {"number": n}) + "\n" for n, row in enumerate(rows)]
    (project / "first.jsonl").write_text("".join(lines[: ROWS // 2]))
    (project / "second.jsonl").write_text("".join(lines[ROWS // 2 :]))
    stack = LocalStack(tmp_path, config)
    yield stack
    stack.close()


def start_redis(stack):
    process = stack.up("redis")
    stack.wait(lambda: stack.complaint("redis") is None)
    url = (stack.project / ".rollstream/redis-url").read_text().strip()
    stack.env["ROLLSTREAM_REDIS_URL"] = url
    return process, redis.Redis.from_url(url, decode_responses=True)


def test_redis_makes_a_private_password_and_keeps_it_and_its_data(stack):
    process, client = start_redis(stack)
    address = client.get_connection_kwargs()
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(address["host"], address["port"]).ping()
    assert re.fullmatch("[0-9a-f]{48}", address["password"])
    assert stat.S_IMODE((stack.project / ".rollstream").stat().st_mode) == 0o700
    wanted = {"appendonly": "yes", "maxmemory-policy": "noeviction", "lua-time-limit": "600000"}
    assert client.config_get(*wanted) == wanted
    client.set("kept", "yes")
    process.terminate()
    stack.finish(process)
    assert stack.complaint("redis") is not None
    _, client = start_redis(stack)
    assert client.get_connection_kwargs() == address
    assert client.get("kept") == "yes"


def test_the_manuals_commands_reach_the_default_project_from_the_host_and_from_cli(tmp_path):
    def in_cli(command):
        return stack.finish(stack.up("cli", *command.partition(" cli ")[2].split()))

    project = shutil.copytree(CONFIG.parent, tmp_path / "examples/project")
    write_copy_task(tmp_path / "more.jsonl", 5)
    with closing(LocalStack(tmp_path, project / CONFIG.name)) as stack:
        start_redis(stack)
        on_host = shown("export ROLLSTREAM_REDIS_URL=$("), shown("rollstream enqueue examples/")
        assert "Enqueued 5 tasks" in shell("\n".join(on_host), tmp_path)
        in_cli(shown("docker compose run --rm cli rollstream enqueue"))
        status = in_cli(shown("docker compose run --rm cli rollstream status"))
    assert f"{5 + 2 * len(read_jsonl(project / 'train.jsonl'))} enqueued" in status


@pytest.mark.long
def test_the_cpu_services_train_what_is_enqueued_while_they_scale_and_drain(stack):
    def ready_servers():
        return [each for each in stack.status()["servers"] if each["state"] == "ready"]

    start_redis(stack)
    roles = ("learner", "vllm", "scorer", "rollout", "dashboard")
    assert all(stack.complaint(name) for name in roles)
    first = {name: stack.up(name) for name in roles}
    stack.wait(lambda: "has version" in stack.log("syncer"))
    for name in roles:
        stack.wait(lambda name=name: stack.complaint(name) is None)
    stack.wait(lambda: stack.status()["waiting_on"].startswith("prompts"))

    stack.call("enqueue", stack.project / "first.jsonl")
    stack.wait_for_step(2)

    second = {name: stack.up(name) for name in ("vllm", "rollout", "scorer")}
    stack.wait(lambda: "is up" in second["vllm"].output())
    stack.wait(lambda: all("ready" in second[name].output() for name in ("rollout", "scorer")))
    stack.wait(lambda: len(ready_servers()) == 2)

    (stack.project / "hold").touch()
    stack.finish(stack.up("cli", "rollstream", "enqueue", "tiny.toml", "second.jsonl", "--close"))
    stack.wait(lambda: stack.status()["queue"]["leased"] == 2 * CONCURRENCY)
    first["rollout"].terminate()
    first["scorer"].terminate()
    stack.wait(lambda: re.search("Draining [1-9]", first["rollout"].output()))
    (stack.project / "hold").unlink()
    first["vllm"].terminate()
    for name in second:
        stack.finish(first[name])

    assert "Finished" in stack.finish(first["learner"])
    audit = stack.audit()
    assert audit["trained"] + audit["filtered"] == audit["enqueued"] == ROWS
    scored = Counter((stack.project / "scored").read_text().split())
    assert scored == {str(number): GROUP_SIZE for number in range(ROWS)}
    assert (stack.folder / "model/config.json").exists()
    assert "No heartbeat" in stack.complaint("learner")
    assert all(stack.complaint(name) is None for name in second)


@pytest.mark.long
def test_the_tinker_service_is_healthy_and_its_clients_outlive_a_restart(
    stack, tiny_model, monkeypatch
):
    import tinker

    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    settings = f'model.path = "{tiny_model}"\ninference.engine = "embedded"'
    (stack.project / "tinker.toml").write_text(settings)
    start_redis(stack)
    first = stack.up("tinker")
    stack.wait(lambda: "Serving Tinker's API" in first.output())
    url = f"http://127.0.0.1:{stack.services['tinker']['ports'][0]['published']}"
    inputs = {"target_tokens": [3, 4], "weights": [1.0, 1.0]}
    data = [tinker.Datum(model_input=tinker.ModelInput.from_ints([2, 3]), loss_fn_inputs=inputs)]
    # Not `with`: after a failure, the SDK would try to close it for five minutes.
    service = tinker.ServiceClient(base_url=url, api_key="tml-of-the-stack")
    client = service.create_lora_training_client(str(tiny_model), rank=2).result()
    client.forward_backward(data, "cross_entropy")
    client.optim_step(tinker.AdamParams(learning_rate=0.01))
    trained = client.forward(data, "cross_entropy").result().metrics
    first.kill()
    # Redis may not be listed: it writes its title over its environment.
    stack.wait(lambda: {each.name() for each in stack.processes()} <= {"redis-server"})
    second = stack.up("tinker")
    stack.wait(lambda: "Serving Tinker's API" in second.output())
    assert client.forward(data, "cross_entropy").result().metrics == trained
    service.close("success").result()
    stack.wait(lambda: stack.complaint("tinker") is None)
    second.terminate()
    stack.finish(second)
