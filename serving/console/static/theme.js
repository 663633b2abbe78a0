// Light or dark: the system's choice until the user makes one.

import { $, fill } from "./dom.js";
import { icon } from "./icons.js";

const THEME = "feedloom.theme";
const { style } = document.documentElement;

style.colorScheme = localStorage.getItem(THEME);

fill($("theme"), icon("theme")).addEventListener("click", () => {
  const dark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
  localStorage.setItem(THEME, style.colorScheme);
});
