// The line of health.

import { $, fill, h } from "./dom.js";
import { count, figure, percent, sum, whole } from "./format.js";

const LATE_SECONDS = 30;

const state = (tone, text) => h("strong.state", { "data-tone": tone }, text);
const fact = (name, value) => h("span", {}, `${name} `, h("b", {}, value));

export function showHealth({ lag_seconds: lag, timeline_hit_rate: hits, model, delivery }) {
  const troubles = [
    delivery.redis === "down" && "Redis is down",
    lag > LATE_SECONDS && "Fan-out is behind",
    delivery.set_aside > 0 && `${count(delivery.set_aside, "job")} set aside`,
    ...Object.entries(model.refused).map(([version, why]) => `Model ${version} was refused: ${why}`),
  ].filter(Boolean);
  fill(
    $("health"),
    troubles.length ? troubles.map((trouble) => state("warn", trouble)) : state("good", "Healthy"),
    fact("Model", model.version ? `v${model.version}, ${model.ranker}` : "none, formula"),
    fact("Fan-out lag", `${figure(lag)} s`),
    fact("Queued", whole(sum(Object.values(delivery.queue_depth)))),
    fact("Timeline hit rate", hits === null ? "no reads yet" : percent(hits)),
    fact("Redis", delivery.redis),
  );
}

export const showOutage = (error) => fill($("health"), state("bad", error.message));
