"""The page itself, in headless Chromium."""

import shlex
from argparse import Namespace

import pytest
from playwright.async_api import expect

from rollstream import commands
from rollstream.common.config_files import to_toml
from rollstream.dashboard import run
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.steering import Steering
from rollstream.pipeline.store import connect
from rollstream.schemas.messages import (
    FailedEpisode,
    Failure,
    Label,
    Process,
    Row,
    Server,
    Trajectory,
    Weights,
)
from tests.rollstream.dashboard.dashboard_runs import (
    HOSTILE,
    METRICS,
    Folder,
    group,
    opened,
    tool_episode,
)
from tests.support.browser import address_of, visit
from tests.support.manual import shown
from tests.support.queues import Queue
from tests.support.runs import ROLLSTREAM

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.long]


async def test_page_follows_a_run_from_before_its_first_step(browser, tmp_path):
    folder = Folder(tmp_path, "run.steps=2000")
    async with opened(browser, folder) as page:
        await expect(page.locator("#searched")).to_have_text("No rollouts yet.")
        folder.append("eval.jsonl", {"step": 0, "reward_mean": 0.125})
        early = ({"step": step, "reward_mean": 0.25, **METRICS} for step in range(1, 1000))
        folder.append("metrics.jsonl", *early)
        folder.step(1000)
        await expect(page.locator("#step")).to_have_text("Step 1,000 of 2,000")
        await expect(page.locator("#tiles b").first).to_have_text("0.5")
        await expect(page.locator("#reward")).to_contain_text("held out0.125")
        await expect(page.locator("#time")).to_contain_text("75% waiting for rollouts")
        await expect(page.locator(".bars div")).to_have_text(["25%0", "75%1"])
        await expect(page.locator("#latest span")).to_have_text(["two", "two"])

        box = await page.locator("#reward .u-over").bounding_box()
        await page.mouse.move(box["x"] + 100, box["y"] + 50)
        await page.mouse.down()
        await page.mouse.move(box["x"] + 200, box["y"] + 50, steps=2)
        await page.mouse.up()
        await expect(page.locator("#tiles b").first).to_have_text("0.25")
        await page.click("#zoom")
        await expect(page.locator("#tiles b").first).to_have_text("0.5")


async def test_page_draws_each_curve_and_the_queue(browser, tmp_path, redis_server):
    folder = Folder(tmp_path, f"redis.url={redis_server.url}")
    folder.step(1, entropy=1.5, tokens_per_second=250)
    curves = {"Reply length": "3", "Entropy": "1.5", "Logprob gap": "0.01", "Throughput": "250"}
    async with connect(redis_server.url, "demo") as store, opened(browser, folder) as page:
        queue = Queue(store)
        await queue.open(tasks=7, window=2)
        await queue.claim()
        for title, last in curves.items():
            card = page.locator(f"#charts .card:has(h2:text-is('{title}'))")
            await expect(card.locator("canvas")).to_be_visible()
            await expect(card.locator(".u-value").last).to_have_text(last)
        await expect(page.locator("#queue")).to_contain_text("5prompts waiting2groups in flight")


async def test_withdrawn_tasks_are_counted(browser, tmp_path, redis_server, capsys):
    folder = Folder(tmp_path, f"redis.url={redis_server.url}")
    folder.step(1, tokens_per_second=1.0, staleness_mean=0.0, reward_mean=0.5)
    async with connect(redis_server.url, "demo") as store, opened(browser, folder) as page:
        queue, steering = Queue(store), Steering(store)
        await queue.open(tasks=5, window=1)
        await steering.withdraw([row async for row, _ in steering.rows()], "dropped")
        await queue.serve(0, 0, window=5)
        await queue.work()
        await queue.log.finish()
        await expect(page.locator("#queue")).to_contain_text("5enqueued in all0failed5withdrawn")
        await expect(page.locator("#why")).to_contain_text("withdrawn, and so not trained: 5.")
        await commands.status(folder.config, Namespace(json=False))
    assert "0 waiting, 0 in flight, 0 failed, 5 withdrawn" in capsys.readouterr().out


async def test_page_follows_the_light_or_dark_scheme(browser, tmp_path):
    async with opened(browser, Folder(tmp_path)) as page:
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            colour = await page.evaluate("getComputedStyle(document.body).color")
            assert (int(colour.partition("(")[2].split(",")[0]) > 128) == (scheme == "dark")


async def test_groups_are_filtered_compared_and_coloured(browser, tmp_path):
    folder = Folder(tmp_path)
    folder.step(3, ("trained", group("rare", (0, 1, 0.5), source="code", reply="abc")))
    folder.step(4, *(("trained", group(f"common-{i}")) for i in range(35)))
    async with opened(browser, folder, may_end=True) as page:
        await expect(page.locator("#latest")).to_contain_text("Step 4")
        rows, marks = page.locator("#groups button"), page.locator("article:first-child mark")
        await expect(rows).to_have_count(30)
        await page.route("**/api/groups?*", lambda request: request.abort(), times=1)
        await page.click("#more")
        await expect(page.locator("#refused")).to_have_text("The dashboard does not answer.")
        await page.click("#more")
        await expect(rows).to_have_count(36)
        await page.select_option("[name=source]", "code")
        await expect(rows).to_have_count(1)
        await expect(page.locator("article b")).to_have_text(["Reward 1", "Reward 0.5", "Reward 0"])
        for mode in ("logprob", "version"):
            await page.get_by_role("button", name=mode).click()
            await expect(page.locator(".switch [aria-pressed=true]")).to_have_text(mode)
            await expect(marks).to_have_text(["a", "b", "c"])
            a, b, c = await marks.evaluate_all(
                "all => all.map(m => getComputedStyle(m).background)"
            )
            assert a == b != c
        keys = ["version 1, age 1", "version 0, age 2"]
        await expect(page.locator("#group .keys span")).to_have_text(keys)
        await page.fill("[name=min_reward]", "1.5")
        await page.keyboard.press("Enter")
        await expect(page.locator("#searched")).to_have_text("No group matches.")


async def test_a_failed_try_stands_last_in_its_group_with_its_transcript(browser, tmp_path):
    folder, made = Folder(tmp_path), group("flaky", (-2, -1))
    messages = [{"role": role, "content": "Hm"} for role in ("assistant", "inserted")]
    made.failed_episodes = [FailedEpisode("No sandbox", Trajectory([], "", 5, messages=messages))]
    folder.step(1, ("trained", made))
    async with opened(browser, folder) as page:
        await page.get_by_role("button", name="logprob").click()
        await expect(page.locator("article mark").first).to_be_visible()
        titles = ["Reward -1", "Reward -2", "Failed try, 5 tokens"]
        await expect(page.locator("article b")).to_have_text(titles)
        await expect(page.locator("article.better")).to_have_count(1)
        roles = ["assistant", "inserted by the workflow, not written by the model"]
        await expect(page.locator("article .role")).to_have_text(roles)
        await expect(page.locator("#latest span")).to_have_text(["two", "two"])


async def test_hostile_text_stays_text_everywhere(browser, tmp_path, redis_server, monkeypatch):
    async def with_diagnosis(config, real=run.status_of):
        status = await real(config)
        status.warnings, status.bottleneck, status.restarts = [HOSTILE], HOSTILE, {HOSTILE: 2}
        return status

    monkeypatch.setattr(run, "status_of", with_diagnosis)
    folder = Folder(tmp_path, f"redis.url={redis_server.url}")
    messages = [{"role": HOSTILE, "content": HOSTILE}]
    folder.step(
        1,
        ("trained", group(HOSTILE, source=HOSTILE, prompt=messages, reply=HOSTILE)),
        ("failed", Failure("b", Row(HOSTILE, {HOSTILE: 1}), HOSTILE)),
        ("filtered", group("c")),
    )
    folder.evaluation(0, [0, 0], group("e", prompt=HOSTILE, reply=HOSTILE), rewards={HOSTILE: 1})
    async with connect(redis_server.url, "demo") as store, opened(browser, folder) as page:
        await Registry(store).beat(Process("rollout", 1, "elsewhere", note=HOSTILE), 600)
        updating = Server("http://127.0.0.1:1", "updating", Weights(Label(1, 7), 0))
        await Registry(store).set_server(updating)
        await expect(page.locator("#processes tr").last).to_contain_text("serverupdating7")
        places = "#warnings #bottleneck #restarts #processes #latest #reward #groups #across"
        for place in [*places.split(), "#group article:first-child", "#prompts"]:
            await expect(page.locator(place)).to_contain_text(HOSTILE)
        await page.get_by_role("button", name="logprob").click()
        await expect(page.locator(".tokens").first).to_have_text(HOSTILE)
        await page.locator("#groups button").nth(1).click()
        await expect(page.locator("#group article pre")).to_have_text([HOSTILE])
        assert await page.locator("main img, main script").count() == 0
        assert await page.evaluate("window.hit") is None


async def test_episodes_are_searched_and_read_and_the_address_keeps_the_view(browser, tmp_path):
    folder = Folder(tmp_path)
    folder.step(9, ("trained", tool_episode("tools")), ("trained", group("plain", reply="é")))
    async with opened(browser, folder) as page:
        rows, card = page.locator("#groups button"), page.locator("#group article")
        await expect(rows).to_have_count(2)
        plain = "filtered", group("even", (0, 0))
        folder.step(10, ("failed", Failure("f", Row("?", source="broken"), "it raised")), plain)
        await expect(rows.first).to_contain_text("it raised")
        await expect(page.locator("#group")).to_contain_text("task tools")
        await expect(page.locator("[name=source]")).to_contain_text("broken")

        await page.fill("[name=min_reward]", ".5")
        await page.fill("[name=text]", "MULTIPLY")
        await page.keyboard.press("Enter")
        await expect(rows).to_have_count(1)
        await expect(card.locator(".found")).to_have_text("multiply")
        await expect(card.locator(".call pre")).to_have_text("a: 9007199254740993")
        await expect(page.locator("#group .answer")).to_contain_text("9007199254740995")
        await expect(card.locator(".role")).to_have_text(["assistant", "tool", "assistant"])

        await page.get_by_role("button", name="version").click()
        await page.select_option("[aria-label=Metric]", "train/logprob_gap")
        await page.reload()
        await expect(page.locator("[name=text]")).to_have_value("MULTIPLY")
        await expect(page.locator("[aria-label=Metric]")).to_have_value("train/logprob_gap")
        await expect(card.locator(".tokens")).to_have_text("Let me see.Q: Done.")
        await expect(card.locator("hr")).to_have_count(1)
        tints = "all => new Set(all.map(mark => getComputedStyle(mark).background)).size"
        assert await card.locator("mark").evaluate_all(tints) == 4
        await card.locator("mark").last.click()
        await page.keyboard.press("ArrowLeft")
        await expect(card.locator(".values")).to_contain_text("logprob -0.125, version 7")

        for _ in range(3):
            await page.go_back()
        await expect(rows).to_have_count(4)
        await rows.nth(2).click()
        await page.keyboard.press("ArrowDown")
        await expect(page.locator("#group")).to_contain_text("task plain")
        await page.keyboard.press("Tab")
        await expect(page.locator("#group :focus")).to_have_count(1)
        folder.step(11)
        await page.click("#newer")
        await expect(rows).to_have_count(5)


async def test_evaluations_are_labelled_by_their_weights_and_set_side_by_side(browser, tmp_path):
    folder = Folder(tmp_path)
    steps = ({"step": step, "reward_mean": 0.99958, **METRICS} for step in range(1, 61))
    folder.append("metrics.jsonl", *steps)
    figures = {"reward_stderr": 0.1, "prompts": 2}
    sums = group("eval-0", (0,), reply="three"), group("eval-1", (0,), prompt="2+2?", reply="five")
    folder.evaluation(0, [0, 0], *sums, reward_mean=0.25, **figures)
    # The held-out file has lost its first row in between.
    later = group("eval-0", (1,), prompt="2+2?", reply="four")
    folder.evaluation(25, [54, 56], later, reward_mean=0.375, **figures, failed=1)
    async with opened(browser, folder) as page:
        await expect(page.locator("#tiles b").first).to_have_text("0.99958")
        await expect(page.locator("#tiles .card").nth(1)).to_have_text(
            "Held-out reward0.375± 0.1 · versions 54–562 prompts, 1 failed"
            "from 0.25 at version 0: within the error"
        )
        await expect(page.locator("#prompts b")).to_have_text(["0 → –", "0 → 1"])
        await page.locator("#prompts button").last.click()
        await expect(page.locator("#across article pre")).to_have_text(["five", "four"])
        await expect(page.locator("#across h3").last).to_have_text("Weight versions 54–56")

        chart, values = page.locator("#reward .plot"), page.locator("#reward .u-value")
        for key in "End", "Shift+ArrowLeft":
            await chart.press(key)
        await expect(values).to_have_text(["50", "0.99958", "–"])
        for _ in range(4):
            await chart.press("ArrowRight")
        await expect(values).to_have_text(["54", "0.99958", "0.375 (versions 54–56)"])
        await chart.press("+")
        await expect(page.locator("#zoom")).to_have_text("Steps 39–69 · show all")
        await page.set_viewport_size({"width": 360, "height": 800})
        await page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


async def test_runs_are_overlaid_and_their_differing_settings_listed(browser, tmp_path, run_of):
    slow = Folder(tmp_path / "a", "run.name=slow", "learner.lr=1e-6", "model.path=some/model")
    secret = "inference.env.ANY=hunter2"
    fast = Folder(
        tmp_path / "b", "run.name=fast", "learner.lr=0.5", "model.path=some/model", secret
    )
    slow.step(1, ("trained", group("a", (0, 0.5))))
    fast.step(1, ("trained", group("b", (1, 0.5))))
    (tmp_path / "runs").mkdir()
    for name, folder in ("my-project", slow), ("low-lr", fast):
        folder.config.run_folder.config.write_text(to_toml(folder.config))
        folder.path.rename(tmp_path / "runs" / name)
    commands = run_of(tmp_path / "config.toml")
    _, *arguments = shlex.split(shown("rollstream dashboard runs/"))
    process = commands.spawn([*ROLLSTREAM, *arguments, "--port", "0"])
    async with visit(browser, address_of(commands, process)) as page:
        await expect(page.locator("#reward .u-legend")).to_contain_text("slow0.25fast0.75")
        differing = page.locator("#settings tr:has(code)")
        await expect(differing).to_have_text(
            ["inference.env.ANY(not shown)(not shown)", "learner.lr1e-60.5"]
        )
        await expect(page.locator("#group")).to_contain_text("task a")
        await page.get_by_role("button", name="fast").click()
        await expect(page.locator("#group")).to_contain_text("task b")
        await expect(page.locator("#tiles b").first).to_have_text("0.75")


async def test_page_joins_no_figures_of_different_rewards(browser, tmp_path):
    folder = Folder(tmp_path)
    for step, since in ((1, 0), (2, 0), (3, 3), (4, 3)):
        figures = {"reward_mean": step / 8, "comparable_since": since}
        folder.step(step, **figures)
        folder.evaluation(step, [step, step], group("eval-0", (step,)), **figures)
    async with opened(browser, folder) as page:
        await expect(page.locator("#reward")).to_contain_text("training, until step 20.25")
        await expect(page.locator("#reward")).to_contain_text("held out, until step 20.25")
        await expect(page.locator("#tiles")).to_contain_text("from 0.375 at step 3")
        await expect(page.locator("#tiles")).not_to_contain_text("0.125")
        await expect(page.locator("#prompts b")).to_have_text(["3 → 4"])
