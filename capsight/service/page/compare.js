// The view Compare: one query on two models, under the verdict between them.

import { counted, element, say } from "./elements.js";
import { searchRequest } from "./query.js";
import { resultCard } from "./search.js";
import { call } from "./service.js";

const SHOWN = 12;
const OUTCOMES = { better: "is better than", worse: "is worse than", "cannot tell": "cannot be told from" };

const points = (share) => `${share > 0 ? "+" : ""}${(100 * share).toFixed(1)}`;
const difference = ({ difference: mean, low, high }) =>
  `${points(mean)} points (${low == null ? "too few groups to tell" : `${points(low)} to ${points(high)}`})`;

function verdictBox(verdict, judged) {
  const measured = verdict.images
    ? `${verdict.metric} ${difference(verdict)}, on ${counted(verdict.images, `${verdict.split} image`)}.`
    : `every ${verdict.split} image trained one of the two.`;
  const slices = (verdict.worst_slices ?? []).map((slice) => element(
    "tr", {},
    element("th", {}, `${slice.column} = ${slice.value}`),
    element("td", {}, counted(slice.images, "image")),
    element("td", {}, difference(slice)),
    element("td", { class: slice.outcome }, slice.outcome),
  ));
  const summary = `The weakest of ${counted(verdict.slices_tested ?? 0, "slice")}`;
  const isWorse = verdict.worst_slices?.some((slice) => slice.outcome === "worse");
  return element(
    "div", { class: "verdict" },
    element(
      "p", {}, `${verdict.task}: ${judged} `,
      element("b", { class: verdict.outcome }, OUTCOMES[verdict.outcome]),
      ` ${verdict.against}: ${measured}`,
    ),
    slices.length > 0 && element(
      "details", { open: isWorse ? "" : null }, element("summary", {}, summary), element("table", {}, slices),
    ),
  );
}

function sideColumn(side, other) {
  const theirs = new Set(other.results.map((result) => result.image));
  const cards = side.results.map((result) => {
    const card = resultCard(result);
    card.classList.toggle("alone", !theirs.has(result.image));
    return card;
  });
  return element(
    "section", {},
    element("h2", {}, `${side.role} `, element("small", {}, side.model.replace(/(@\w{8})\w{32}$/, "$1"))),
    cards.length ? element("div", { class: "grid" }, cards) : element("p", { class: "faint" }, "It finds nothing."),
  );
}

export async function showCompare(signal) {
  const request = searchRequest();
  if (!request) {
    say("Search, to see this model's results beside the candidate's, or the starting model's.");
    return [];
  }
  say("Comparing…");
  const { sides, judged, verdicts } = await call("compare", { ...request, top: SHOWN }, signal);
  say("By the images alone, without keywords. A blue border marks a result that the other side lacks.");
  const none = element("p", { class: "verdict faint" }, "No verdict between these two is stored. `capsight compare` gives one.");
  return [
    ...(verdicts.length ? verdicts.map((verdict) => verdictBox(verdict, judged)) : [none]),
    element("div", { class: "sides" }, sideColumn(sides[0], sides[1]), sideColumn(sides[1], sides[0])),
  ];
}
