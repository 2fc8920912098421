// Shows the view that the URL names.

import { showCompare } from "./compare.js";
import { byId, say, sayFailure } from "./elements.js";
import { address, navigate, parameter, queryForm } from "./query.js";
import { showReview } from "./review.js";
import { showSearch } from "./search.js";
import { call } from "./service.js";

const VIEWS = new Map([["search", showSearch], ["compare", showCompare], ["review", showReview]]);
const links = document.querySelectorAll("nav a");
const changesFor = ({ dataset }) => ({ view: dataset.view === "search" ? null : dataset.view });
let showing = new AbortController();

async function show(info, showQuery) {
  showing.abort();
  const { signal } = (showing = new AbortController());
  const view = VIEWS.has(parameter("view")) ? parameter("view") : "search";
  for (const link of links) {
    link.href = address(changesFor(link));
    link.ariaCurrent = link.dataset.view === view ? "page" : null;
  }
  byId("query").hidden = view === "review" || !info.images;
  document.title = [parameter("q"), "capsight"].filter(Boolean).join(" · ");
  showQuery();
  byId("view").ariaBusy = "true";
  let content = [];
  try {
    if (info.images || view === "review") content = await VIEWS.get(view)(signal, info);
    else say("This service has no index to search. Start it with --index DIR. Its routes are at /docs.");
  } catch (error) {
    if (!signal.aborted) sayFailure(error, () => navigate({}));
  }
  if (signal.aborted) return;
  byId("view").replaceChildren(...content);
  byId("view").ariaBusy = "false";
}

say("Loading…");
call("info").then((info) => {
  const showQuery = queryForm(info.facets), typed = byId("text").value;
  byId("model").textContent = info.model;
  for (const link of links) {
    link.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      navigate(changesFor(link));
    });
  }
  addEventListener("popstate", () => show(info, showQuery));
  show(info, showQuery);
  byId("text").value ||= typed;
  if (!parameter("q")) byId("text").focus();
}, (error) => sayFailure(error, () => location.reload()));
