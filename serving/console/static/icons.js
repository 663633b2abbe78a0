import { svg } from "./dom.js";

const CIRCLE = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0";
const PATHS = {
  like: "M12 20C6 16 3.5 12.6 3.5 9.3a4.5 4.5 0 0 1 8.5-2a4.5 4.5 0 0 1 8.5 2C20.5 12.6 18 16 12 20z",
  reply: "M6 5h12a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7l-4 4v-4H6a2 2 0 0 1-2-2V7a2 2 0 0 1 2-2z",
  repost: "M4 11V9a2 2 0 0 1 2-2h13l-3-3M20 13v2a2 2 0 0 1-2 2H5l3 3",
  reject: `${CIRCLE}M8.5 16q3.5-3.5 7 0M9 9.5v.5M15 9.5v.5`,
  block: `${CIRCLE}M5.6 5.6l12.8 12.8`,
  theme: `${CIRCLE}M12 3v18M12 9l4.5-4.5M12 14.5l7.5-7.5M12 20l8.8-8.8`,
};

export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": true }, svg("path", { d: PATHS[name] }));
