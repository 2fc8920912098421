// The query. All of it lives in the URL, but for an uploaded image.

import { button, byId, element, sayFailure } from "./elements.js";
import { thumbnail } from "./service.js";

const LONGEST_SIDE = 1024;
let upload = null;

export const parameter = (name) => new URLSearchParams(location.search).get(name);

export function address(changes) {
  const next = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(changes)) {
    if (value) next.set(name, value);
    else next.delete(name);
  }
  return `?${next}`;
}

export function navigate(changes) {
  if (address(changes) !== address({})) history.pushState(null, "", address(changes));
  dispatchEvent(new PopStateEvent("popstate"));
}

function filters() {
  try {
    return { ...JSON.parse(parameter("where")) };
  } catch {
    return {};
  }
}

export function searchRequest() {
  const parts = { text: parameter("q"), like: parameter("like"), image: upload };
  const isEmpty = !Object.values(parts).some(Boolean);
  return isEmpty ? null : { ...parts, where: filters(), cutoff: !parameter("all") };
}

const submit = (changes = {}) => navigate({ q: byId("text").value.trim(), all: null, ...changes });

export function searchLike(image) {
  upload = null;
  navigate({ q: null, like: image, all: null });
  scrollTo(0, 0);
}

function setFilter(column, value) {
  const where = JSON.stringify({ ...filters(), [column]: value });
  submit({ where: where === "{}" ? null : where });
}

function filterControl({ column, values, min, max }) {
  if (values) {
    const onchange = ({ target }) => setFilter(column, values[target.selectedIndex - 1]);
    const options = ["any", ...values].map((value) => element("option", {}, String(value)));
    const select = element("select", { onchange, "aria-label": column }, options);
    const show = (wanted) => { select.selectedIndex = values.indexOf(wanted) + 1; };
    return { column, show, label: element("label", {}, column, select) };
  }
  const onchange = () => {
    const given = Object.entries(ends).filter(([, input]) => input.value !== "");
    const range = Object.fromEntries(given.map(([end, input]) => [end, input.valueAsNumber]));
    setFilter(column, given.length ? range : undefined);
  };
  const input = (end, placeholder) => element("input", {
    type: "number", step: "any", placeholder, onchange, "aria-label": `${column} ${end}`,
  });
  const ends = { min: input("from", min), max: input("to", max) };
  const show = (wanted) => { for (const end in ends) ends[end].value = wanted?.[end] ?? ""; };
  return { column, show, label: element("label", {}, column, ends.min, "to", ends.max) };
}

async function searchByFile(file) {
  if (!file || byId("query").hidden) return;
  try {
    // A phone's photograph is megabytes, of which the model reads a few hundred pixels.
    const bitmap = await createImageBitmap(file);
    const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
    const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
    const canvas = element("canvas", { width, height });
    canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
    upload = canvas.toDataURL("image/png");
    submit({ like: null });
  } catch {
    sayFailure(new Error(`This browser cannot read ${file.name} as an image. Give a JPEG or a PNG.`));
  }
}

function listen() {
  byId("query").addEventListener("submit", (event) => { event.preventDefault(); submit(); });
  byId("choose").addEventListener("click", () => byId("file").click());
  byId("file").addEventListener("change", ({ target }) => {
    searchByFile(target.files[0]);
    target.value = "";
  });
  addEventListener("paste", (event) => searchByFile(event.clipboardData.files[0]));
  for (const name of ["dragover", "dragleave", "drop"]) {
    addEventListener(name, (event) => {
      event.preventDefault();
      document.body.classList.toggle("dropping", name === "dragover");
      if (name === "drop") searchByFile(event.dataTransfer.files[0]);
    });
  }
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, select")) return;
    event.preventDefault();
    byId("text").select();
  });
}

// Returns a function that makes the form show the URL's query.
export function queryForm(facets) {
  const controls = facets.map(filterControl);
  byId("filters").replaceChildren(...controls.map((control) => control.label));
  listen();
  return () => {
    const [like, where] = [parameter("like"), filters()];
    const chip = (picture, remove) => element("span", {}, "Like", picture, button("Remove", remove));
    const uploaded = () => element("img", { src: upload, alt: "your image" });
    byId("text").value = parameter("q") ?? "";
    for (const control of controls) control.show(where[control.column]);
    byId("examples").replaceChildren(...[
      like && chip(thumbnail(like, "the example"), () => submit({ like: null })),
      upload && chip(uploaded(), () => { upload = null; submit(); }),
    ].filter(Boolean));
  };
}
