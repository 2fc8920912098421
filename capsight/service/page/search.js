// The view Search: a grid of results, with feedback.

import { button, byId, counted, element, say, sayFailure } from "./elements.js";
import { navigate, searchLike, searchRequest } from "./query.js";
import { call, thumbnail } from "./service.js";

const PAGE = 24, MOST_RESULTS = 1000;
const THUMB = "M1 7h3v8H1zM5 7l3-6c1.5 0 2 1 2 2L9.4 6H14c1 0 1.2 1 1 2l-1.5 6c-.2.7-.7 1-1.5 1H5z";

export function resultCard(result, ...actions) {
  const cells = Object.entries(result.columns).filter(([, value]) => value != null);
  const texts = cells.filter(([, value]) => typeof value === "string");
  const named = texts.find(([name]) => /caption|title|name/i.test(name)) ?? texts[0];
  const title = named?.[1] ?? result.image.split("/").pop();
  const details = [result.image, ...cells.map(([name, value]) => `${name}: ${value}`)].join("\n");
  const facts = [result.id, result.score.toFixed(3)].filter(Boolean).join(" · ");
  return element(
    "figure", { class: "card", title: details },
    thumbnail(result.image, title),
    element("figcaption", {}, element("b", {}, title), element("small", {}, facts)),
    element("div", { class: "actions" }, actions),
  );
}

function thumbs(result, text) {
  const both = [true, false].map((right) => {
    const icon = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    icon.setAttribute("viewBox", "0 0 16 16");
    icon.appendChild(document.createElementNS(icon.namespaceURI, "path")).setAttribute("d", THUMB);
    const label = right ? "Right for this search" : "Wrong for this search";
    const thumb = button(icon, async () => {
      const isNew = thumb.ariaPressed === "false";
      try {
        await call("feedback", { text, id: result.image, right: isNew ? right : null });
      } catch (error) {
        return sayFailure(error);
      }
      for (const other of both) other.ariaPressed = String(isNew && other === thumb);
      say(isNew ? "Saved. The next training run reads it." : "Taken back.");
    }, { class: right ? "up" : "down", title: label, "aria-label": label, "aria-pressed": false });
    return thumb;
  });
  return both;
}

function sayNothingFound(request) {
  const hasFilters = Object.keys(request.where).length > 0;
  say(
    `Nothing here matches that${hasFilters ? " and these filters" : ""}.`,
    hasFilters ? button("Clear the filters", () => navigate({ where: null })) : "",
    request.cutoff ? button("Show the nearest anyway", () => navigate({ all: "1" })) : "",
  );
}

export async function showSearch(signal, info) {
  const request = searchRequest();
  if (!request) {
    const how = info.reads_text ? "by words, by an id, or by an image" : "by an image";
    say(`Search ${counted(info.images, "image")} ${how}.`);
    return [];
  }
  const grid = element("div", { class: "grid" });
  const more = button("Show more", () => addPage().catch(sayFailure), { class: "more" });
  let model = null;

  async function addPage() {
    say("Searching…");
    more.disabled = true;
    const offset = grid.children.length, top = Math.min(PAGE, MOST_RESULTS - offset);
    const answer = await call("search", { ...request, top, offset }, signal)
      .finally(() => { more.disabled = false; });
    // Another model ranks anew, so its pages do not follow this one's.
    if (model && model !== answer.model) return navigate({});
    byId("model").textContent = model = answer.model;
    grid.append(...answer.results.map((result) => resultCard(
      result,
      button("More like this", () => searchLike(result.image)),
      ...(request.text ? thumbs(result, request.text) : []),
    )));
    more.hidden = answer.results.length < PAGE;
    if (grid.children.length) say(`${more.hidden ? "" : "The first "}${counted(grid.children.length, "result")}.`);
    else sayNothingFound(request);
  }

  await addPage();
  return [grid, more];
}
