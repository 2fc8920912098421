// Calls the service: asks for its key when it wants one, and waits while it loads a model.

import { byId, element, say } from "./elements.js";

const key = () => sessionStorage.getItem("key");
const authorization = () => (key() ? { Authorization: `Bearer ${key()}` } : {});

function askForKey() {
  const dialog = byId("key");
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    sessionStorage.setItem("key", dialog.querySelector("input").value.replace(/[^!-~]/g, ""));
    resolve();
  }, { once: true }));
}

export async function call(route, body, signal) {
  for (;;) {
    const headers = { ...authorization(), "Content-Type": "application/json" };
    const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
    const response = await fetch(route, request).catch((error) => {
      throw signal?.aborted ? error : new Error("The service does not answer. Is it still running?");
    });
    const answer = await response.json().catch(() => ({}));
    signal?.throwIfAborted();
    if (response.ok) return answer;
    if (response.status === 401) await askForKey();
    else if (response.status === 503) {
      say(answer.detail?.replace(" Try again.", " Waiting…") ?? "Waiting…");
      await new Promise((resolve) => setTimeout(resolve, 1000));
    } else throw new Error(answer.detail ?? `The service failed, with status ${response.status}.`);
  }
}

// An <img> cannot send the key, so with one its image is fetched once it comes into view.
const whenSeen = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    whenSeen.unobserve(target);
    target.addEventListener("load", () => URL.revokeObjectURL(target.src));
    fetch(target.dataset.src, { headers: authorization() })
      .then((response) => response.blob())
      .then((blob) => { target.src = URL.createObjectURL(blob); });
  }
});

export function thumbnail(image, alt) {
  const address = `thumbnail?${new URLSearchParams({ image })}`;
  const picture = element("img", { alt, loading: "lazy", [key() ? "data-src" : "src"]: address });
  if (key()) whenSeen.observe(picture);
  return picture;
}
