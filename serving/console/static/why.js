// The box that answers "why not this post?".

import * as api from "./api.js";
import { $, fill, h, loader, onSubmit, problem } from "./dom.js";
import { figure, whole, words } from "./format.js";
import { RULES } from "./glossary.js";
import { place } from "./place.js";
import { sourceChips } from "./post.js";
import { featureTable, predictionTable } from "./score.js";

const run = loader($("answer"), (error) => fill($("answer"), problem(error)));

/** An answer holds for one viewer at one moment. This also drops one that is on its way. */
export const clearAnswer = () =>
  run(
    () => fill($("answer")),
    () => {},
  );

function verdict({ outcome, rule, rank }) {
  switch (outcome) {
    case "served":
      return ["good", `It is number ${rank} on the first page of For You.`];
    case "outranked":
      return ["warn", `It was a candidate, and came number ${whole(rank)}: below the first page of For You.`];
    case "filtered":
      return ["bad", [`${RULES.get(rule) ?? ""} The rule is `, h("code", {}, rule), "."]];
    case "not_retrieved":
      return [
        "warn",
        "No rule removes it, but no source chose it. It shows after the ranked posts, newest first.",
      ];
    case "unknown_post":
      return [null, "No stored post has this id."];
    default:
      return [];
  }
}

function showAnswer(why) {
  const [tone, sentence] = verdict(why);
  const predictions = predictionTable(why.predictions);
  fill(
    $("answer"),
    h(
      "div.row",
      {},
      h("strong.state.grow", { "data-tone": tone }, words(why.outcome)),
      typeof why.score === "number" && h("span.hint", {}, `Score ${figure(why.score)}`),
    ),
    h("p", {}, sentence),
    why.sources.length > 0 && h("div.row", {}, sourceChips(why.sources)),
    why.top_features.length > 0 &&
      h("details", {}, h("summary", {}, "Features that mattered most"), featureTable(why.top_features)),
    predictions && h("details", {}, h("summary", {}, "Predictions"), predictions),
  );
}

onSubmit($("why"), () => run(() => api.explain(place().viewer, $("why-post").value), showAnswer));
