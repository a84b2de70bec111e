"""A loop on the two controllers. Prints what the trainer's calls return."""

import json
from array import array
from pathlib import Path

import mine

import rollstream

rows = [{"prompt": f"{n} 1 2", "answer": str(n), "level": 3} for n in range(2)]
maze = {"class": "mine.py:Maze", "config": {"size": 9}, "extras": {"max_turns": 2}}


def roll_out(*args, **kwargs):
    assert rollouts.submit(rows[:1], *args, **kwargs) == 1
    [rollout] = rollouts.wait(count=1, timeout=None, raise_timeout=False)
    assert isinstance(rollout, rollstream.Rollout) and rollout.error == "", rollout.error
    return rollout


with rollstream.RolloutController(config="config.toml") as rollouts:
    trainer = rollstream.TrainController(config=rollouts)
    assert rollouts.get_world_size() == 1 and rollouts.model_name == str(Path("model").absolute())
    assert rollouts.get_endpoint_url().endswith("/v1")
    asked = [{"role": "user", "content": "0 1 2"}]
    assert rollouts.render_chat_completion(messages=asked, tools=None) == [2, 3, 4]

    played = roll_out(workflow=None, source="digits")
    row = played.row
    assert (row.prompt, row.answer, row.extra, row.source) == ("0 1 2", "0", {"level": 3}, "digits")
    assert played.rewards == [each.reward for each in played.trajectories]
    assert len(played.rewards) == 4 and played.stats["replies"] == 2
    for each in played.trajectories:
        assert abs(each.reward - (each.rewards["own"] + 0.5 * 1 + 0.25 * 4)) < 1e-9
        assert each.truncated is True and each.messages[-1]["content"] == each.completion
        # The first turn is made with `generate`, and CHANGELOG.md says that it is now among them.
        assert [message["role"] for message in each.messages] == ["user", "assistant"] * 3
        versions = []
        for segment in each.segments:
            token_ids = array("i", segment.token_ids)
            assert token_ids[:3].tolist() == [2, 3, 4] and segment.start in (3, 4)
            assert len(array("f", segment.logprobs)) == len(token_ids) - segment.start
            versions += array("i", segment.versions)
        assert set(versions) == {0, -1} and versions.count(0) == each.tokens

    assert roll_out(mine.agent).rewards == [11.0] * 4
    in_maze = roll_out("environment", envs={"maze": maze})
    assert in_maze.rewards == [1.5] * 4 and in_maze.stats["closed"] == 1
    contents = [message["content"] for message in in_maze.trajectories[0].messages]
    # The model's own reply stands before what replaced it, as CHANGELOG.md says.
    assert contents[:2] + contents[3:5] == ["0 1 2", "9", "5", "8"]
    assert len(roll_out("tools", tools=["mine.py:add"], timeout=60).trajectories[0].messages) == 2
    single = roll_out("single_turn")
    assert [(len(each.segments), each.messages) for each in single.trajectories] == [(1, [])] * 4

    # A reward that the program changes is the one that is trained on.
    for each in played.trajectories:
        each.reward = 1.0
    trainer.forward_backward(batch=[played])
    unmoved = trainer.optim_step(lr=0)["grad_norm"]
    for number, each in enumerate(played.trajectories):
        each.reward = float(number)
    returned = {"forward_backward": trainer.forward_backward([played])}
    returned["optim_step"] = trainer.optim_step(lr=None)
    assert returned["forward_backward"]["logprob_gap"] < 1e-3
    assert unmoved < 1e-3 < returned["optim_step"]["grad_norm"]
    returned["forward_backward of rows"] = trainer.forward_backward(rows)
    trainer.optim_step()
    assert trainer.publish() == 1
    assert set(array("i", roll_out("single_turn").trajectories[0].segments[0].versions)) == {1}
    trainer.save(folder="saved")
    trainer.save_state(folder="state")
    trainer.load_state(folder="state")
    # The rollout controller closes a trainer that was left open.
assert Path("saved/model.safetensors").exists()
print(json.dumps(returned))
