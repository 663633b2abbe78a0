// How one order of posts differs from another.

import { h } from "./dom.js";
import { count } from "./format.js";

export const ids = (items) => items.map((item) => item.item_id);

/** Positions count from 0. A post that was not there `before` has -1. */
export function movement(before, position) {
  if (before < 0) return h("span.move", { "data-tone": "accent" }, "new");
  if (before === position) return null;
  const places = Math.abs(before - position);
  const [tone, arrow, way] = before > position ? ["good", "↑", "up"] : ["bad", "↓", "down"];
  return h("span.move", { "data-tone": tone, role: "img", "aria-label": `${way} ${places}` }, arrow + places);
}

export function difference(before, after) {
  const stayed = before.filter((item) => after.includes(item));
  const parts = [
    [before.length - stayed.length, "out"],
    [after.length - stayed.length, "in"],
    // Those that only closed a gap have not moved.
    [
      after.filter((item) => before.includes(item)).filter((item, index) => item !== stayed[index]).length,
      "reordered",
    ],
  ].filter(([posts]) => posts > 0);
  const said = parts.map(([posts, how], index) => `${index ? posts : count(posts, "post")} ${how}`);
  return said.join(", ") || "no change in the order";
}
