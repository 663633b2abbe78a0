// Sliders that preview other action weights.

import * as api from "./api.js";
import { $, fill, h, loader, problem } from "./dom.js";
import { words } from "./format.js";
import { showOrders } from "./orders.js";
import { place } from "./place.js";

const PAUSE_MS = 150; // a drag asks once it rests

const tried = new Map(); // kept from viewer to viewer, to try one change on several
let inForce = {};
let timer;

const run = loader($("orders"), (error) => fill($("orders"), problem(error)));

export function showWeights() {
  for (const part of ["sliders", "orders"]) fill($(part));
  preview((current) => {
    inForce = current.standing.weights;
    const predicted = new Set(current.items.flatMap((item) => Object.keys(item.predictions)));
    const actions = Object.keys(inForce).filter((action) => predicted.has(action));
    fill($("sliders"), actions.map(slider));
  });
}

/** Both orders are read together, so that only the weights differ. */
function preview(first) {
  clearTimeout(timer);
  const { viewer } = place();
  const weights = JSON.stringify(Object.fromEntries(tried));
  run(
    () => Promise.all([api.pageWithStanding({ viewer }), tried.size && api.page({ viewer, weights })]),
    ([current, other]) => {
      first?.(current);
      showOrders(current, other || current);
      showSettings();
    },
  );
}

function slider(action) {
  const usual = inForce[action];
  const reach = Math.ceil(Math.max(10, 3 * Math.abs(usual)));
  const [min, max] = usual < 0 ? [-reach, 0] : [0, reach];
  const shared = { step: "any", value: tried.get(action) ?? usual, oninput: ({ target }) => change(target) };
  const range = h("input", { ...shared, type: "range", min, max, step: reach > 10 ? 0.5 : 0.1, id: `weight-${action}` });
  const number = h("input", { ...shared, type: "number", "aria-label": `${words(action)}, as a number` });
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
