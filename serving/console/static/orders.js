// Two orders of a first page side by side, with a line from each post's place to its new one.

import { $, fill, h, id, svg } from "./dom.js";
import { count, figure } from "./format.js";
import { movement } from "./post.js";

const ids = (page) => page.items.map((item) => item.item_id);

export function showOrders(current, preview) {
  const [before, after] = [ids(current), ids(preview)];
  fill(
    $("orders"),
    h("p.note", { role: "status" }, summary(current, preview)),
    h(
      "div.orders",
      {},
      column("Current", current, (item) => !after.includes(item) && h("span.move", {}, "out")),
      slopes(before, after),
      column("Preview", preview, (item, position) => movement(before.indexOf(item), position)),
    ),
  );
}

function summary(current, preview) {
  if (!current.items.length) return "This viewer's For You is empty, so there is nothing to order.";
  if (!current.model) return "This viewer is in a newest-first holdout, where weights do nothing.";
  if (current.model.ranker !== "heavy") {
    const by = current.model.ranker === "light" ? "light ranker" : "formula";
    return `The ${by} ranks this feed, and only the heavy ranker uses weights. "feedloom train" makes one.`;
  }
  if (preview === current) return "Move a slider to see this viewer's first page under other weights.";
  const before = ids(current);
  const places = ids(preview).map((item) => before.indexOf(item));
  const arrived = places.filter((was) => was < 0).length;
  const moved = places.filter((was, position) => was >= 0 && was !== position).length;
  return `With these weights, ${count(arrived, "post")} would come in and ${moved} would move.`;
}

function column(title, page, mark) {
  const line = (item, position) =>
    h(
      "li",
      { "data-item": item.item_id, title: item.text },
      h("span.rank", {}, `${position + 1}`),
      h("span.clipped", {}, h("b", {}, id(item.author_id)), " ", id(item.text || item.post_id)),
      mark(item.item_id, position),
      item.score !== null && h("span.hint.points", {}, figure(item.score)),
    );
  return h("div", {}, h("h2", {}, title), h("ol", { "aria-label": title }, page.items.map(line)));
}

function slopes(before, after) {
  const rows = Math.max(before.length, after.length);
  const curves = after.map((item, to) => {
    const from = before.indexOf(item);
    const [left, right] = [from + 0.5, to + 0.5];
    const tone = from === to ? null : from > to ? "good" : "bad";
    return from >= 0 && svg("path", { d: `M0 ${left}C.5 ${left} .5 ${right} 1 ${right}`, "data-tone": tone });
  });
  const frame = { class: "slopes", viewBox: `0 0 1 ${rows}`, preserveAspectRatio: "none", "aria-hidden": true };
  return svg("svg", { ...frame, "--rows": rows }, curves);
}
