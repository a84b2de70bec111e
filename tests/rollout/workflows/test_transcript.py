"""A transcript has every turn, whatever the workflow does to its history."""

import asyncio
import copy
import random

import pytest

from rollstream.pipeline.blobs import compacted, restore
from rollstream.schemas.messages import conversations
from tests.rollout.episodes import END, REWRITING, Script, encode, scripted, text_of, turns, user
from tests.rollout.workflows.test_workflows import Events, environment, going_on


def numbered(count):
    return Script(*(f"Reply {number}{END}" for number in range(count)))


def said(messages):
    return [(each["role"], each["content"]) for each in messages]


async def test_a_summary_hides_no_turn_from_the_reward():
    async def workflow(episode, row):
        messages = episode.prompt
        messages += [await episode.chat(messages), user("Forbidden")]
        await episode.chat(messages)
        await episode.chat([*episode.prompt, user("Summary")])

    async with scripted(numbered(3)) as rig:
        await rig.sample(workflow)
    contents = [each["content"] for each in rig.scored[0].messages]
    assert contents == ["Hi", "Reply 0", "Forbidden", "Reply 1", "Summary", "Reply 2"]


async def test_an_elided_result_is_added_once_and_equal_results_each_time():
    async def workflow(episode, row):
        messages = episode.prompt
        for turn in range(4):
            messages += [await episode.chat(messages), user("Same")]
            if turn:
                messages[2 * turn]["content"] = "Elided"

    async with scripted(Script(f"Ok{END}")) as rig:
        (trajectory,) = await rig.sample(workflow)
    contents = " ".join(each["content"] for each in trajectory.messages)
    assert contents == "Hi Ok Same Ok Elided Same Ok Elided Same Ok"


async def test_what_replaced_a_reply_is_kept_apart_from_it():
    def step():
        return going_on() | {"postprocessed_action": "Tidied"}

    async with scripted(numbered(2), **environment(max_turns=2)) as rig:
        (trajectory,) = await rig.sample(log=Events().logger(), step=step)
    assert said(trajectory.messages)[2:] == [
        *[("assistant", "Reply 0"), ("inserted", "Tidied")],
        *[("user", "More"), ("assistant", "Reply 1")],
    ]


async def test_turns_of_generate_are_on_record():
    async def workflow(episode, row):
        ids = episode.render(episode.prompt)
        ids += (await episode.generate(ids)).token_ids + encode("Result")
        await episode.generate(ids)
        await episode.generate(encode("Afresh"))

    async with scripted(numbered(3)) as rig:
        (trajectory,) = await rig.sample(workflow)
    contents = [each["content"] for each in trajectory.messages]
    assert contents == ["Hi", "Reply 0", "Result", "Reply 1", "Afresh", "Reply 2"]
    assert conversations(trajectory.contexts) == [[0, 1], [0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize("history", ["append", "template"])
@pytest.mark.parametrize("seed", range(8))
async def test_any_edits_leave_each_turn_once_with_its_own_context(seed, history):
    generator, seen = random.Random(seed), []

    async def talk(episode, messages):
        asked = copy.deepcopy(messages)
        messages.append(await episode.chat(messages))
        seen.append([each["content"] for each in (*asked, messages[-1])])
        messages.append(user(generator.choice("ab")))
        place = generator.randrange(len(messages))
        match generator.randrange(6):
            case 0:
                messages[place]["content"] = generator.choice("abc")
            case 1:
                del messages[1:place]
            case 2:
                messages.insert(place, user("c"))

    async def workflow(episode, row):
        branches = [episode.prompt]
        for _ in range(10):
            branches = [*branches[-2:], copy.deepcopy(generator.choice(branches))]
            await asyncio.gather(*(talk(episode, each) for each in branches[-2:]))

    script = numbered(20)
    async with scripted(script, history=history) as rig:
        (made,) = await rig.sample(workflow)
    script.check(made)
    paths = conversations(made.contexts)
    assert [[made.messages[i]["content"] for i in path] for path in paths] == seen
    replies = [i for i, each in enumerate(made.messages) if each["role"] == "assistant"]
    assert replies == [path[-1] for path in paths]
    stored = compacted(made, {})
    assert len(stored.segments[-1].token_ids) < len(made.segments[-1].token_ids)
    restore(stored, {})
    assert stored == made


async def test_a_long_conversation_is_not_rendered_whole_for_each_turn(monkeypatch):
    script, rendered = Script(f"Ok{END}"), []
    async with scripted(script, max_turns=200, max_length=4096) as rig:
        template = type(rig.client.chat.template)
        apply = template._apply

        def counting(self, messages, *rest):
            rendered.append(len(messages))
            return apply(self, messages, *rest)

        monkeypatch.setattr(template, "_apply", counting)
        (trajectory,) = await rig.sample(turns(200))
        assert sum(rendered) < 8 * 200
        whole = rig.client.chat.render(trajectory.messages[:-1])
    assert script.exchanges[-1][0] == whole


async def test_a_template_that_numbers_its_messages_is_given_all_of_them():
    template = REWRITING.replace("~ m.role ~", "~ m.role ~ loop.index ~")
    async with scripted(Script(f"Ok{END}"), template) as rig:
        (trajectory,) = await rig.sample(turns(8))
    assert all(f"user{number}\n" in text_of(trajectory.segments[0]) for number in range(1, 16, 2))
