"""The page's rollouts, episodes and held-out replies."""

import io
import shutil
from pathlib import Path

import pytest
from PIL import Image
from playwright.async_api import expect

from rollstream.common.media import reference
from rollstream.dashboard import config_at, serving
from rollstream.schemas.messages import Failure, Row
from rollstream.state.records import Records
from tests.rollout.episodes import END, REWRITING, SMOL, Script, scripted, user
from tests.rollout.test_gateway import TOOLS, agent
from tests.rollstream.dashboard.dashboard_runs import HOSTILE, Folder, group, opened, polled
from tests.support.browser import visit
from tests.support.runs import read_jsonl

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.long]

RELEASED = Path(__file__).parents[2] / "released"


async def search(page, text, within=""):
    await page.fill("[name=text]", text)
    await page.select_option("[name=within]", within)
    await expect(page.locator("#results")).to_have_attribute("aria-busy", "false")


async def played(workflow, *replies, **settings):
    async with scripted(Script(*(each + END for each in replies)), REWRITING, **settings) as rig:
        return await rig.roll_out(workflow)


async def test_each_turn_has_its_agent_reward_and_advantage_and_each_episode_its_tries(
    browser, tmp_path
):
    plays = iter([{"a": [1, 2], HOSTILE: 4}, None, {"a": [0, 0], HOSTILE: 2}])

    async def workflow(episode, row):
        rewards = next(plays)
        for name in ("a", HOSTILE, "a"):
            await episode.chat([user("Move")], agent=name)
            if not rewards:
                raise OSError("the board broke")
        return rewards

    folder = Folder(tmp_path, "learner.advantage=per_turn", f"model.path={SMOL}")
    folder.step(1, ("trained", await played(workflow, "Go", group_size=2, episode_retries=1)))
    async with opened(browser, folder) as page:
        best, retried = page.locator("#group article").first, page.locator("#group article").last
        await expect(page.locator("#group article")).to_have_count(2)
        await expect(best.locator(".turn > .facts")).to_have_text(
            [
                "Turn 1areward 1advantage +1.52 tokens",
                f"Turn 2{HOSTILE}reward 4advantage +12 tokens",
                "Turn 3areward 2advantage +12 tokens",
            ]
        )
        await expect(best.locator(".try")).to_have_count(0)
        await expect(retried.locator(".try summary")).to_contain_text("Try 1 failed after 2 tokens")
        await expect(retried.locator(".try pre").last).to_be_hidden()
        await search(page, "board broke")
        await expect(retried.locator(".try pre").last).to_be_visible()

        await page.get_by_role("button", name="logprob").click()
        rows = ["turnagentrewardadvantage", "1a0-1.5", f"2{HOSTILE}2-1", "3a0-1"]
        await expect(retried.locator(".by-turn tr")).to_have_text(rows)


async def test_an_episode_shows_its_branches_and_what_the_model_did_not_write(browser, tmp_path):
    async def workflow(episode, row):
        trunk = episode.prompt
        trunk += [await episode.chat(trunk)]
        left = [*trunk, user("Left")]
        left += [await episode.chat(left), user("On")]
        await episode.chat([*trunk, user("Right")])
        await episode.chat(left)
        await episode.chat([*trunk[:1], {"role": "assistant", "content": "Tidied"}, user("So?")])
        await episode.chat([user("Summary")])

    folder = Folder(tmp_path)
    made = await played(workflow, "Forbidden", *(f"Reply {n}" for n in range(2, 7)))
    folder.step(1, ("trained", made))
    async with opened(browser, folder) as page:
        turns = page.locator("#group .turn")
        await expect(turns).to_have_count(6)
        await expect(turns.locator("summary")).to_have_text(
            [
                "Branches from turn 1",
                "Continues turn 2",
                "Its history was rewritten",
                "Begins a new context",
            ]
        )
        await turns.nth(2).locator("summary").click()
        await expect(turns.nth(2).locator(".fork pre")).to_have_text(["Hi", "Forbidden", "Right"])
        await expect(turns.nth(4).locator(".role").first).to_contain_text(
            "not written by the model"
        )
        for text, found in ("forbidden", 1), ("tidied", 0):
            await search(page, text, "replies")
            await expect(page.locator("#groups button")).to_have_count(found)


async def test_an_agents_calls_are_shown_and_found(browser, tmp_path):
    async def play(ask):
        messages = [user("Hi")]
        reply = (await ask(messages, tools=TOOLS)).message
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "3 files"}
        await ask([*messages, reply.model_dump(), result], tools=TOOLS)
        return 1

    call = '<tool_call>{"name":"f","arguments":{"command":"ls -l"}}</tool_call>'
    folder = Folder(tmp_path)
    folder.step(
        1, ("trained", group("plain")), ("trained", await played(agent(play), call, "Done"))
    )
    async with opened(browser, folder) as page:
        await search(page, "ls -l", "replies")
        await expect(page.locator("#groups button")).to_have_count(1)
        await expect(page.locator("#group .call")).to_have_text("fcommand: ls -l")
        await expect(page.locator("#group .given")).to_have_text("tool3 files")
        await search(page, '<tool_call>{"name"', "replies")
        await expect(page.locator("#group .written .found")).to_be_visible()
        await expect(page.locator("#group .written pre")).to_have_text(call)


@pytest.mark.parametrize("name", ["multi-turn", "images"])
async def test_a_run_of_an_earlier_release_is_shown_whole(browser, tmp_path, name):
    shutil.unpack_archive(RELEASED / f"{name}.tar.gz", tmp_path)
    lines = read_jsonl(tmp_path / "run/rollouts/step-000005.jsonl")
    lines = [each for each in lines if each["task_id"] == lines[0]["task_id"]]
    lines.sort(key=lambda each: -each["reward"])
    config = config_at(str(tmp_path / "run"), [])
    async with serving([config]) as url, visit(browser, url) as page:
        await expect(page.locator("#group article")).to_have_count(len(lines))
        for line, shown in zip(lines, await page.locator("#group article").all(), strict=True):
            texts = [each["content"] for each in line.get("messages", ())] or [line["completion"]]
            await expect(shown.locator("pre")).to_have_text(list(filter(None, texts)))


async def test_tokens_keep_characters_whole_and_show_what_was_searched(browser, tmp_path):
    folder = Folder(tmp_path)
    folder.step(1, ("trained", group("a", (1,), reply="a😀中 b")))
    async with opened(browser, folder, view="#colour=logprob&text=😀中") as page:
        marks = page.locator("#group .tokens mark")
        await expect(marks).to_have_text(["a", "", "", "", "😀", "", "", "中", " ", "b"])
        hits = await marks.evaluate_all("all => all.map(mark => mark.matches('.hit'))")
        assert hits == [False, *[True] * 7, False, False]
        await marks.nth(1).click()
        await expect(page.locator(".values")).to_contain_text("logprob -0.125")


async def test_an_empty_reply_says_so_and_an_image_leaves_the_question_in_sight(browser, tmp_path):
    image, name = io.BytesIO(), "0" * 32
    Image.new("RGB", (300, 400), "teal").save(image, "png")
    content = [reference(name), reference(name), {"type": "text", "text": "Which colour?"}]
    made = group("a", prompt=[{"role": "system", "content": "Look.\nThen answer."}, user(content)])
    made.row.images = {name: image.getvalue()}
    made.trajectories[0].completion, made.trajectories[1].completion = "", " \n"
    folder = Folder(tmp_path)
    folder.step(1, ("trained", made))
    async with opened(browser, folder, view="#at=rollouts") as page:
        await expect(page.locator("#group .blank")).to_have_text(["Only white space", "Empty"])
        await expect(page.locator("#latest span")).to_have_text(["Only white space", "Empty"])
        await expect(page.locator("#group img").last).to_have_js_property("naturalWidth", 300)
        await expect(page.locator("#group .context pre").last).to_be_in_viewport(ratio=1)


async def test_a_link_or_a_reload_shows_the_same_group_where_the_reader_was(browser, tmp_path):
    folder = Folder(tmp_path)
    folder.step(1)
    async with opened(browser, folder) as page:
        shown = page.locator("#group .facts").first
        await expect(shown).to_contain_text("task-1")
        folder.step(2)
        await expect(page.locator("#groups button")).to_have_count(2)
        await page.reload()
        await expect(shown).to_contain_text("task-1")
        await polled(page)
        await expect(shown).not_to_be_in_viewport()

        await shown.scroll_into_view_if_needed()
        await page.wait_for_function("() => location.hash.includes('at=rollouts')")
        address = page.url
        for link, task in (address, 1), (address.partition("#")[0] + "#group=2:0:task-2", 2):
            await page.goto("about:blank")
            await page.goto(link)
            await expect(shown).to_contain_text(f"task-{task}")
            await expect(shown).to_be_in_viewport()

        await page.fill("[name=first]", "9" * 25)
        await page.keyboard.press("Enter")
        await expect(page.locator("#searched")).to_have_text("No group matches.")


async def test_a_link_to_a_group_lands_on_it_below_long_held_out_replies(browser, tmp_path):
    folder = Folder(tmp_path)
    folder.step(1)
    folder.evaluation(1, [1, 1], group("e", [0.0] * 8, reply="line\n" * 30))
    async with opened(browser, folder) as page:
        address = page.url.partition("#")[0]
        await page.goto("about:blank")
        await page.goto(address + "#group=1:0:task-1")
        await expect(page.locator("#held-out article")).to_have_count(8)
        await polled(page)
        await expect(page.locator("#group .facts").first).to_be_in_viewport(timeout=5000)


async def test_while_a_branch_fills_no_batch_the_newest_group_comes_first(browser, tmp_path):
    folder = Folder(tmp_path)
    folder.checkpoint(70, origin_run="another", origin_step=70)
    for i in range(40):
        made = group(f"{i}", (0, 0), prompt=f"Number {i}")
        Records(folder.config.run_folder).write_pending("filtered", made, 71, "text")
    async with opened(browser, folder) as page:
        await expect(page.locator("#latest .prompt").first).to_have_text("Number 39")
        await page.click("#more")
        expected = [f"Number {i}" for i in reversed(range(40))]
        await expect(page.locator("#groups .prompt")).to_have_text(expected)


def evaluate(folder, step, rewards, reply=lambda i: "two"):
    """A reward of None is a prompt that failed."""
    entries = [
        Failure(f"{i}", Row(f"Prompt {i}", source="sums"), "timed out")
        if reward is None
        else group(f"{i}", (reward,), prompt=f"Prompt {i}", reply=reply(i))
        for i, reward in enumerate(rewards)
    ]
    folder.evaluation(step, [step, step], *entries, reward_mean=0.5)


async def test_held_out_prompts_are_listed_by_how_they_changed_and_found_by_reply(
    browser, tmp_path
):
    folder, later = Folder(tmp_path), [0.5] * 240
    later[7], later[120], later[200], later[230] = 0.25, 1, 0, None
    evaluate(folder, 0, [0.5] * 240)
    evaluate(folder, 10, later, lambda i: "I refuse" if i in (120, 200) else "two")
    async with opened(browser, folder) as page:
        rows = page.locator("#prompts button")
        choices = ["All 240", "Got worse 3", "Got better 1"]
        await expect(page.locator("#changes button")).to_have_text(choices)
        await page.get_by_role("button", name="Got worse").click()
        await expect(rows).to_have_text(
            ["Prompt 2300.5 → failed", "Prompt 2000.5 → 0", "Prompt 70.5 → 0.25"]
        )
        await expect(page.locator("#across")).to_contain_text("timed out")
        await page.fill("#asks", "REFUSE")
        await page.keyboard.press("Enter")
        await expect(rows).to_have_text(["Prompt 2000.5 → 0"])
        await expect(page.locator("#across .found")).to_have_text("refuse")
        await page.get_by_role("button", name="Got better").click()
        await expect(rows).to_have_text(["Prompt 1200.5 → 1"])


async def test_a_new_evaluation_leaves_the_reader_in_place(browser, tmp_path):
    folder = Folder(tmp_path)
    evaluate(folder, 0, [0] * 120)
    async with opened(browser, folder) as page:
        rows, heads = page.locator("#prompts button"), page.locator("#across h3")
        await expect(heads).to_have_count(1)
        evaluate(folder, 10, [1] * 120)
        await expect(heads).to_have_count(2)
        await page.click("#further")
        await rows.nth(110).click()
        await expect(page.locator("#across .context")).to_contain_text("Prompt 110")
        evaluate(folder, 20, [2] * 120)
        await expect(page.locator("#evaluations input")).to_have_count(3)
        await polled(page)
        await expect(rows.nth(110)).to_be_focused()
        await expect(rows.nth(110)).to_be_in_viewport()
        await page.click("#newest")
        await expect(heads.last).to_have_text("Weight version 20")
        await expect(page.locator("#across .context")).to_contain_text("Prompt 110")


async def test_each_of_several_runs_has_its_own_news_and_held_out_replies(browser, tmp_path):
    done, live = (Folder(tmp_path / name, f"run.name={name}") for name in ("done", "live"))
    for folder in done, live:
        folder.step(1, ("trained", group("a")), ("trained", group("b")))
        name = folder.config.run.name
        folder.evaluation(0, [0, 0], group("e", prompt=f"Asked of {name}"), time=1)
    async with opened(browser, done, live) as page:
        await page.locator("#prompts button").click()
        await page.locator("#groups button").last.click()
        live.step(2, reward_mean=0.125)
        await expect(page.locator("#reward")).to_contain_text("live0.125")
        await polled(page)
        await expect(page.locator("#newer")).to_be_hidden()
        for name in "live", "done":
            await page.get_by_role("button", name=name, exact=True).click()
            await expect(page.locator("#across .context")).to_contain_text(f"Asked of {name}")
