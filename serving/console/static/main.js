// Signing in and out, and showing the view that the address names.

import * as api from "./api.js";
import { $, fill, h, id, onSubmit } from "./dom.js";
import { showExperiments } from "./experiments.js";
import { showFeed } from "./feed.js";
import { showHealth, showOutage } from "./health.js";
import "./keyboard.js";
import { link, place, settle, takeKey, VIEWS } from "./place.js";
import "./theme.js";
import { dismiss } from "./toast.js";
import { showWeights } from "./weights.js";
import { clearAnswer } from "./why.js";

const POLL_MS = 5000;

let activeUsers = null; // null until signed in; then fixed, so that the links do not shuffle under the pointer

async function enter() {
  const key = takeKey();
  if (key) api.key.set(key);
  if (!api.key.get()) return showGate("");
  if (key || !activeUsers) {
    try {
      activeUsers = (await readStatus()).active_users;
    } catch (error) {
      return showGate(error.message);
    }
  }
  if (place().viewer === null) settle({ viewer: activeUsers[0] ?? "" });
  showConsole();
}

async function readStatus() {
  const status = await api.status();
  showHealth(status);
  showExperiments(status.reports);
  return status;
}

async function poll() {
  if (activeUsers && !document.hidden) await readStatus().catch(showOutage);
  setTimeout(poll, POLL_MS);
}

function showGate(reason) {
  activeUsers = null;
  $("console").hidden = true;
  $("gate").hidden = false;
  $("refusal").textContent = reason;
  $("key").focus();
}

function showConsole() {
  const { view, viewer } = place();
  $("gate").hidden = true;
  $("console").hidden = false;
  for (const name of VIEWS) $(`${name}-view`).hidden = name !== view;
  $("viewing").hidden = view === "experiments";
  $("viewer").value = viewer;
  if (!$("suggested").hasChildNodes()) {
    fill(
      $("suggested"),
      activeUsers.slice(0, 6).map((user) => h("a.chip", { "data-viewer": user }, id(user))),
    );
  }
  for (const anchor of document.querySelectorAll("#views a, #feeds a, #suggested a")) {
    anchor.href = link(anchor.dataset);
    anchor.ariaCurrent = String(anchor.hash === link({}));
  }
  dismiss();
  clearAnswer();
  if (view === "feed") showFeed();
  if (view === "weights") showWeights();
}

onSubmit($("sign-in"), () => {
  api.key.set($("key").value);
  $("key").value = "";
  enter();
});
onSubmit($("viewing"), () => {
  location.hash = link({ viewer: $("viewer").value });
});
$("sign-out").addEventListener("click", () => {
  api.key.forget();
  location.reload(); // so that no post stays behind in the page
});
addEventListener("refused", ({ detail }) => {
  api.key.forget();
  showGate(detail);
});
addEventListener("hashchange", enter);

enter();
setTimeout(poll, POLL_MS);
