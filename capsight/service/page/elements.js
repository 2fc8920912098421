// Builds elements. Users' text only ever becomes a text node or an attribute.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value != null) made.setAttribute(name, value);
  }
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export const button = (label, onclick, attributes = {}) =>
  element("button", { type: "button", onclick, ...attributes }, label);

export function say(...parts) {
  byId("status").className = "";
  byId("status").replaceChildren(...parts);
}

export function sayFailure(error, retry) {
  say(error.message, retry ? button("Try again", retry) : "");
  byId("status").className = "failed";
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
