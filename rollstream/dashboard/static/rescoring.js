// What the latest `rollstream rescore` found, beside its curves.

import { placeText } from "./group.js";
import { button, byId, count, el, fill, number, plural, table } from "./page.js";
import { setView } from "./view.js";

export function showRescoring(rescoring) {
  byId("rescoring").hidden = !rescoring;
  if (!rescoring) return;
  fill("parting", rescoring.fault ? el("p.down", rescoring.fault) : findings(rescoring));
  const changed = rescoring.most_changed ?? [];
  const heads = ["Changed most", "Reward", "Prompt", "Reply"];
  fill("changed", changed.length > 0 && table(heads, changed.map(changedRow)));
}

function findings(rescoring) {
  const { reward, parts_at: step, command, origin, live_rewards, errors, unsaved_steps } = rescoring;
  const replies = (n) => `${count(n)} ${n === 1 ? "reply" : "replies"}`;
  const notes = [
    origin && `They may have parted before this branch began. Rescore ${origin} too.`,
    ...Object.entries(live_rewards).map(
      ([source, n]) => `The workflow's own reward is kept for ${replies(n)} of ${source}.`,
    ),
    ...Object.entries(errors).map(([why, n]) => `Left out, ${replies(n)}: ${why}`),
    unsaved_steps > 0 && `No rollouts were saved for ${plural(unsaved_steps, "step")}.`,
  ];
  const verdict =
    step == null
      ? " does not part from the run's own at any step."
      : [" parts from the run's own at ", el("b", `step ${count(step)}`), "."];
  return [
    el("p", "The reward ", el("code", reward), verdict, command && " To train it from before that:"),
    command && el("pre", command),
    notes.filter(Boolean).map((note) => el("p.muted", note)),
  ];
}

function changedRow({ step, task_id, is_held_out, old_reward, new_reward, prompt, completion }) {
  const open = () => {
    setView({ group: placeText({ step, offset: 0, task_id }) });
    byId("rollouts").scrollIntoView();
  };
  const where = `step ${count(step)}`;
  const link = Object.assign(button("button.quiet", open, where), { value: `${step} ${task_id}` });
  const text = (value) => Object.assign(el("span", value), { title: value });
  const rewards = `${number(old_reward)} → ${number(new_reward)}`;
  return [is_held_out ? `held out, ${where}` : link, rewards, text(prompt), text(completion)];
}
