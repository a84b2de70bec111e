"""What the README and the manual show must work as shown, here with the tiny model."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import tomli_w

from rollstream.common.config_files import load_config
from tests.support.manual import PAGES, ROOT, blocks, commands, shell, shown
from tests.support.runs import JOINED
from tests.support.tiny import write_copy_task

ON_ONE_MACHINE = [each for each in commands(*PAGES) if re.match(r"rollstream \w+ config", each)]
TUTORIAL = ROOT / "docs/tutorial.md"
NOT_RUN = {
    "it is the command that runs these tests": r"make test(-all)?$",
    "it needs a registry or a cluster": r"\b(docker push|kubectl) ",
    "it needs a GPU": r"benchmarks\.throughput 1\.5b|^(CUDA_VISIBLE_DEVICES|INFERENCE_GPUS)=",
}


def snippets(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (_, text) in enumerate(blocks(page, language))
    ]


def fill_in(folder, model):
    """Edits the starter config as the README tells its reader to."""
    file = folder / "config.toml"
    tables = tomllib.loads(file.read_text())
    tables["run"]["steps"] = 2
    tables["model"] = {"path": str(model), "max_length": 64}
    tables["data"] = {"train": ["train.jsonl"], "eval": ["eval.jsonl"]}
    tables["reward"]["fn"] = "exact"
    tables["rollout"]["max_tokens"] = 1
    tables["learner"]["groups_per_step"] = 4
    tables["inference"]["engine"] = "embedded"
    file.write_text(tomli_w.dumps(tables))
    for seed, name in enumerate(["train", "eval", "more"]):
        write_copy_task(folder / f"{name}.jsonl", 8 if name == "eval" else 200, seed)


def test_every_command_is_run_by_some_test_or_has_a_reason_not_to_be():
    tests = "".join(file.read_text() for file in ROOT.glob("tests/**/*.py"))
    run = {shown(start) for _, start in re.findall(r"""shown\((["'])(.+?)\1\)""", tests)}
    left = set(commands(*PAGES)) - run - set(ON_ONE_MACHINE) - set(commands(TUTORIAL))
    assert [each for each in left if not re.search("|".join(NOT_RUN.values()), each)] == []
    languages = {language for page in PAGES for language, _ in blocks(page)}
    assert languages <= {"sh", "python", "toml", "text", "mermaid"}


@pytest.mark.long
def test_the_commands_run_one_after_another(tmp_path, tiny_model):
    (tmp_path / "replies.jsonl").write_text('{"completion": "4", "answer": "4"}')
    assert len(ON_ONE_MACHINE) > 10
    for command in ON_ONE_MACHINE:
        shell(command, tmp_path)
        if command.startswith("rollstream init"):
            fill_in(tmp_path, tiny_model)
    for folder in (f"runs/{tmp_path.name}/model", "runs/warm-up/model", "exported"):
        assert (tmp_path / folder / "model.safetensors").exists()


@pytest.mark.long
def test_the_tutorial_leads_from_an_empty_folder_to_an_exported_model(tmp_path, tiny_model):
    """With two steps of the tiny model, and made-up rows in place of the download."""
    enter, download, *rest = commands(TUTORIAL)
    assert download.startswith("curl ")
    folder = Path(shell(f"{enter}; pwd", tmp_path).strip())
    for name in re.search(r"{(.+)}", download)[1].split(","):
        rows = ({"question": f"{n} {name}", "answer": f"So.\n#### {n}"} for n in range(10))
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [(_, reward)], (_, config) = blocks(TUTORIAL, "python"), blocks(TUTORIAL, "toml")[0]
    tables = tomllib.loads(config)
    tables["run"]["steps"] = 2
    tables["model"] |= {"path": str(tiny_model), "chat_template": JOINED}
    (folder / "gsm8k.toml").write_text(tomli_w.dumps(tables))
    (folder / "reward.py").write_text(reward)

    output = "".join(shell(command, folder) for command in rest)

    assert '{"reward":1.5,"rewards":{"correct":1.0,"format":1.0}}' in output
    assert "Finished at step 2" in output and "0 lost" in output
    assert (folder / "my-model/model.safetensors").exists()


@pytest.mark.parametrize("code", snippets("python"))
@pytest.mark.long
def test_a_python_snippet_runs(code, tmp_path, tiny_model):
    (tmp_path / "config.toml").write_text((ROOT / "rollstream/starter.toml").read_text())
    fill_in(tmp_path, tiny_model)
    shell(f"python -c {shlex.quote(code)}", tmp_path)


@pytest.mark.parametrize("text", snippets("toml"))
def test_a_config_snippet_loads(text, tmp_path):
    (tmp_path / "config.toml").touch()
    (tmp_path / "snippet.toml").write_text(text)
    load_config(tmp_path / "snippet.toml", ["model.path=a/b"])


@pytest.mark.parametrize(
    "config", sorted(ROOT.glob("examples/*/*.toml")), ids=lambda path: path.parent.name
)
def test_an_example_config_loads(config):
    load_config(config)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            # As GitHub makes them.
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_configuration_page_is_current():
    generated = shell("python docs/configuration.py", ROOT)
    assert generated == (ROOT / "docs/configuration.md").read_text(), "Run `make docs`."
