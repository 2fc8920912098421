// The view Review: the audit's findings, decided with one key each.

import { button, counted, element, say, sayFailure } from "./elements.js";
import { call, thumbnail } from "./service.js";

const DONE = { keep: "Kept", drop: "Dropped", reword: "Reworded as" };

export async function showReview(signal, info) {
  say("Loading the audit…");
  const { file, count, findings } = await call("review", undefined, signal);
  let decided = [];
  // One decision at a time, so that fast keys each act on the finding after the last.
  let queue = Promise.resolve();
  const inTurn = (work) => { queue = queue.then(work).catch(sayFailure); };

  function sayProgress() {
    const open = findings.filter((finding) => !finding.decision).length;
    const rest = count > findings.length ? ` Reload for the other ${count - findings.length}.` : "";
    if (!count) say("The audit found nothing to review.");
    else say(`${counted(open, "finding")} of ${findings.length} to decide. Decisions go into ${file}.${rest}`);
  }

  async function decide(row, action, caption) {
    Object.assign(row.finding, await call("review", { finding: row.finding.key, action, caption }));
    row.showDecision();
    sayProgress();
    decided = [...decided, row].filter(({ finding }) => finding.decision);
    (action === "undo" ? row : rows[rows.indexOf(row) + 1] ?? row).box.focus();
  }

  function findingRow(finding) {
    const state = element("b");
    const input = element("input", { "aria-label": "New caption", required: "", maxlength: 1000 });
    const onsubmit = (event) => {
      event.preventDefault();
      inTurn(() => decide(row, "reword", input.value));
    };
    const form = element("form", { onsubmit, hidden: "" }, input, element("button", {}, "Save"));
    const actions = {
      k: ["Keep", () => decide(row, "keep")],
      d: [finding.caption ? "Drop the caption" : "Drop", () => decide(row, "drop")],
      r: ["Reword", () => {
        form.hidden = false;
        input.value = finding.new_caption ?? finding.caption;
        input.focus();
        input.select();
      }],
      u: ["Undo", () => decide(row, "undo")],
    };
    const buttons = Object.entries(actions).map(([key, [label, act]]) =>
      button([`${label} `, element("kbd", { "aria-hidden": true }, key)], () => inTurn(act)));
    const pictures = info.images ? [finding.id, finding.other_id].filter(Boolean) : [];
    const box = element(
      "article", { class: "finding", tabindex: 0 },
      pictures.map((id) => thumbnail(id, id)),
      element(
        "div", {},
        element("p", {}, element("b", {}, finding.id), element("small", {}, ` ${finding.kind}`)),
        finding.caption && element("p", {}, element("q", {}, finding.caption)),
        element("p", { class: "faint" }, finding.reason),
        element("p", {}, state),
        element("div", { class: "actions" }, buttons),
        form,
      ),
    );
    const showDecision = () => {
      state.textContent = [DONE[finding.decision], finding.new_caption].filter(Boolean).join(" ");
      state.className = finding.decision ?? "";
      form.hidden = true;
      buttons.at(-1).hidden = !finding.decision;
    };
    const row = { finding, box, form, actions, showDecision };
    showDecision();
    return row;
  }

  function press(key) {
    const at = rows.findIndex((row) => row.box.contains(document.activeElement));
    const row = rows[Math.max(0, at)], step = { ArrowDown: 1, ArrowUp: -1 }[key];
    if (step) return rows[at + step]?.box.focus();
    // After a decision the focus has moved on, so this undoes the last one.
    const target = key === "u" && !row.finding.decision ? decided.at(-1) : row;
    return target?.actions[key][1]();
  }

  const rows = findings.map(findingRow);
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") rows.find((row) => row.form.contains(event.target))?.showDecision();
    const isOurs = ["k", "d", "r", "u", "ArrowDown", "ArrowUp"].includes(event.key) && rows.length;
    if (!isOurs || event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    inTurn(() => press(event.key));
  }, { signal });
  sayProgress();
  setTimeout(() => rows[0]?.box.focus());
  return rows.map((row) => row.box);
}
