// Sliders that preview other action weights.

import * as api from "./api.js";
import { $, fill, h, loader, problem } from "./dom.js";
import { words } from "./format.js";
import { showOrders } from "./orders.js";
import { place } from "./place.js";

const PAUSE_MS = 150; // a drag asks once it rests

const tried = new Map(); // kept from viewer to viewer, to try one change on several
let timer;
let reading = Promise.resolve();

const run = loader($("orders"), (error) => fill($("outcome"), problem(error)));

export function showWeights() {
  for (const part of ["sliders", "outcome", "orders"]) fill($(part));
  preview();
}

/** Both orders are read afresh, so that only the weights differ. */
function preview() {
  clearTimeout(timer);
  const { viewer } = place();
  const weights = JSON.stringify(Object.fromEntries(tried));
  const read = async () => [
    await api.pageWithStanding({ viewer }),
    tried.size && (await api.page({ viewer, weights })),
  ];
  // One request at a time: the server sheds those that queue to the light ranker, which has no weights.
  reading = reading.then(read, read);
  run(
    () => reading,
    ([current, other]) => {
      if (!$("sliders").hasChildNodes()) showSliders(current);
      showOrders(current, other || current);
      showSettings();
    },
  );
}

/** A weight counts only where the model predicts its action. */
function showSliders({ items, standing }) {
  const predicted = new Set(items.flatMap((item) => Object.keys(item.predictions)));
  fill(
    $("sliders"),
    Object.entries(standing.weights)
      .filter(([action]) => predicted.has(action))
      .map(slider),
  );
}

function slider([action, usual]) {
  const reach = Math.ceil(Math.max(10, 3 * Math.abs(usual)));
  const [min, max] = usual < 0 ? [-reach, 0] : [0, reach];
  const shared = { value: tried.get(action) ?? usual, oninput: ({ target }) => change(target) };
  const step = reach > 10 ? 0.5 : 0.1;
  // The value comes last, or the browser would clamp it to the default bounds.
  const range = h("input", { type: "range", id: `weight-${action}`, min, max, step, ...shared });
  const number = h("input", {
    type: "number",
    "aria-label": `${words(action)}, as a number`,
    step: "any",
    ...shared,
  });
  const row = h("div.slider", {}, h("label", { for: range.id }, words(action)), range, number);
  row.classList.toggle("changed", tried.has(action));

  function change(input) {
    const weight = input.valueAsNumber;
    if (!Number.isFinite(weight)) return; // half typed
    (input === range ? number : range).value = weight;
    if (row.classList.toggle("changed", weight !== usual)) tried.set(action, weight);
    else tried.delete(action);
    clearTimeout(timer);
    timer = setTimeout(preview, PAUSE_MS);
  }
  return row;
}

function showSettings() {
  const lines = [...tried].map(([action, weight]) => `${action} = ${weight}`);
  fill(
    $("to-keep"),
    lines.length > 0 && [
      h("p.hint", {}, "To keep them, put this in feedloom.toml and restart the server."),
      h("pre", {}, ["[actions]", ...lines].join("\n")),
    ],
  );
}

$("reset").addEventListener("click", () => {
  tried.clear();
  showWeights();
});
