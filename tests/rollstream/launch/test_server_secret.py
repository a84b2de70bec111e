"""Only the run gets into the servers that it starts."""

import json
import re
import stat
import sys
from urllib.request import Request, urlopen

import pytest

from rollstream.rollout.guard.rollstream_guard import SECRET_VARIABLE, is_from_web_page
from tests.support.servers import SPAWNING, teacher_server
from tests.support.strangers import WEB_PAGES, status_for_other_user, status_of

ROUTES = [
    *(("GET", path) for path in ("/health", "/version", "/v1/models", "/metrics", "/unknown")),
    *(("POST", path) for path in ("/inference/v1/generate", "/pause", "/collective_rpc")),
    *(("POST", "/update_weights"), ("OPTIONS", "/pause")),
]


def routes_of_vllm(url, login):
    with urlopen(Request(f"{url}/openapi.json", headers=login)) as reply:
        paths = json.load(reply)["paths"]
    assert "/update_weights" in paths
    return [(verb.upper(), re.sub("[{}]", "", path)) for path in paths for verb in paths[path]]


@pytest.mark.parametrize("engine", ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_every_route_needs_a_secret_that_nothing_shows(tiny_run, request, engine):
    inference = {"engine": engine}
    if engine == "vllm":
        # So that its environment has none of our packages.
        env = SPAWNING | {"PYTHONPATH": ""}
        inference |= {"command": request.getfixturevalue("vllm_command"), "env": env}
    run = tiny_run(inference=inference, env={"VLLM_API_KEY": "of another server"})
    train = run.start()
    run.wait_for_step(1)
    [server] = run.status()["servers"]
    url, processes = server["url"], run.processes()
    [secret] = {each.environ().get(SECRET_VARIABLE) for each in processes} - {None}
    login = {"Authorization": f"Bearer {secret}"}

    assert status_of(f"{url}/health", headers=login) == 200
    for method, path in ROUTES + (routes_of_vllm(url, login) if engine == "vllm" else []):
        for wrong in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {secret}é"}):
            assert status_of(url + path, method, wrong) == 401, path
        for page in WEB_PAGES:
            assert status_of(url + path, method, login | page) == 403, path
    run.wait_for_step(run.step() + 3)

    dashboard = re.search(r"Dashboard: (\S+)", train.output())[1]
    shown = [urlopen(dashboard + path).read().decode() for path in ("/api/status", "/metrics")]
    shown += [json.dumps(run.status()), *(" ".join(each.cmdline()) for each in processes)]
    train.terminate()
    assert secret not in "".join([*shown, run.finish(train, code=1)])
    for file in filter(lambda each: each.is_file(), run.folder.rglob("*")):
        is_public = all(each.stat().st_mode & stat.S_IROTH for each in (file, file.parent))
        is_queue = file.is_relative_to(run.folder / "redis")
        assert secret.encode() not in file.read_bytes() or (is_queue and not is_public), file


def test_a_server_that_ignores_the_guard_is_not_used(tiny_run, tmp_path):
    unguarded = tmp_path / "vllm"
    unguarded.write_text(
        f"#!/bin/sh\nunset {SECRET_VARIABLE}\n"
        f'exec {sys.executable} -m rollstream.embedded "$2" "$3" "$4" "$5" "$6"\n'
    )
    unguarded.chmod(0o700)
    run = tiny_run(inference={"engine": "vllm", "command": str(unguarded)})
    assert "answers without the run's secret" in run.call("train", code=2).stderr


def test_an_embedded_server_of_the_users_needs_no_secret_and_answers_no_web_page(embedded_url):
    assert status_of(f"{embedded_url}/health") == 200
    assert {status_of(f"{embedded_url}/health", headers=page) for page in WEB_PAGES} == {403}


def test_a_server_without_a_secret_is_for_its_own_user(embedded_url):
    assert status_for_other_user(f"{embedded_url}/health") == 403


def test_nobody_can_pause_a_teacher_or_replace_its_weights(tiny_model):
    controls = ("/pause", "/sleep", "/collective_rpc", "/update_weights", "/v1/load_lora_adapter")
    with teacher_server(tiny_model) as teacher:
        assert {status_of(teacher.url + path, "POST") for path in controls} == {404}
        assert status_of(f"{teacher.url}/v1/models") == 200
        for path in ("/inference/v1/generate", "/detokenize"):
            assert status_of(teacher.url + path, "POST") == 400, "it is served, and needs a body"


@pytest.mark.parametrize(
    ("host", "address", "is_foreign"),
    [
        ("LocalHost:1", "127.0.0.1", False),
        ("[::1]:1", "::1", False),
        ("node-7:1", "Node-7", False),
        ("teacher.internal", "0.0.0.0", False),
        ("localhost.example.org", "127.0.0.1", True),
        ("127.0.0.1.example.org:1", "127.0.0.1", True),
        ("", "127.0.0.1", True),
    ],
)
def test_a_host_is_ours_by_address_or_by_the_name_listened_on(host, address, is_foreign):
    assert is_from_web_page({"host": host}, address) == is_foreign
