"""What is measured on a running server."""

import statistics
import time
from collections import defaultdict
from functools import cache, partial

import lightgbm
import numpy as np

from .load import Traffic

LOADS = (0.25, 0.5, 0.75, 1.0, 1.5, 3.0)
"""As multiples of saturation."""


@cache
def _booster():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20_000, 40))
    labels = np.sin(rows).sum(1) + rng.normal(size=len(rows))
    options = {"num_leaves": 31, "num_threads": 1, "verbose": -1}
    return lightgbm.train(options, lightgbm.Dataset(rows, labels), 100), rows[:1500]


def yardstick():
    """The milliseconds of one single-threaded LightGBM predict: 100 trees × 31 leaves on 1,500 × 40."""
    booster, rows = _booster()
    times = []
    for _ in range(40):
        began = time.perf_counter()
        booster.predict(rows, num_threads=1)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def summary(answers):
    served = [answer for answer in answers if answer.status == 200]
    refused = [answer for answer in answers if answer.status != 200]
    assert all(answer.retry_after for answer in refused)
    p50, p99 = np.percentile([answer.ms for answer in served], [50, 99])
    return {
        "requests": len(answers),
        "p50": p50,
        "p99": p99,
        "light": sum("overload" in answer.body["degraded"] for answer in served) / len(answers),
        "refused": len(refused) / len(answers),
    }


async def measure(server, activity, seconds):
    traffic = Traffic(server, *activity)
    async with traffic.session:
        found, yardsticks = {}, [yardstick()]
        for part in (first_pages, stages, cheap_pages, hard_viewers, events):
            found |= await part(traffic, seconds)
            yardsticks.append(yardstick())
    memory = {"ready_seconds": server.ready_seconds, "peak_mb": server.peak_mb()}
    return found | memory | {"yardstick": statistics.median(yardsticks)}


def asks(viewers, **query):
    return [{"viewer": viewer, **query} for viewer in viewers]


async def first_pages(traffic, seconds):
    await traffic.in_turn(asks(await traffic.readers(100)))
    answers, took = await traffic.closed_loop(traffic.read, asks(await traffic.readers(30 * seconds)), 2)
    saturation, curve = len(answers) / took, {}
    assert all(answer.body["model"]["version"] for answer in answers), "no trained model serves"

    async def at(load, seconds):
        queries = asks(await traffic.readers(round(load * saturation * seconds)))
        return summary(await traffic.open_loop(queries, load * saturation))

    for load in LOADS:
        curve[load] = await at(load, seconds * (2 if load == 0.5 else 1 if load < 1 else 0.5))
    # The last overload runs straight into a normal load, of which the first two seconds do not count.
    flood, calm = [asks(await traffic.readers(round(size * saturation))) for size in (6, 1 + seconds / 4)]
    await traffic.open_loop(flood, 3 * saturation)
    recovered = summary((await traffic.open_loop(calm, saturation / 2))[round(saturation) :])
    return {"saturation": saturation, "curve": curve, "recovered": recovered}


async def stages(traffic, seconds):
    answers = await traffic.in_turn(asks(await traffic.readers(200), trace="true"))
    rows = defaultdict(list)
    for answer in answers:
        for row in answer.body["trace"]:
            rows[row["name"]].append(row)
        rest = answer.ms - sum(row["ms"] for row in answer.body["trace"])
        rows["HTTP, auth and hydration"].append({"in": 0, "out": 0, "ms": rest})
    return {
        "stages": {
            name: {key: statistics.median(row[key] for row in each) for key in ("in", "out", "ms")}
            for name, each in rows.items()
        }
    }


async def cheap_pages(traffic, seconds):
    """Pages two to five of For You, then Following, for viewers who have just read a page."""
    found = {}
    for pace, read in (("80/s", partial(traffic.open_loop, rate=80)), ("back to back", traffic.in_turn)):
        viewers = traffic.viewers(10 * seconds)
        answers, later = await traffic.in_turn(asks(viewers)), []
        for _ in range(4):
            cursors = [answer.body["next_cursor"] for answer in answers]
            queries = [{"viewer": viewer, "cursor": at} for viewer, at in zip(viewers, cursors, strict=True)]
            later += (answers := await read(queries))
        found[f"later pages, {pace}"] = summary(later)
        found[f"Following, {pace}"] = summary(await read(asks(viewers * 2, feed="following")))
    return {"cheap": found}


async def hard_viewers(traffic, seconds):
    """One request at a time. A follow voids a timeline, so each viewer's first read rebuilds theirs."""
    wide = [traffic.new_id() for _ in range(10)]
    for viewer in wide:
        follows = [{"type": "follow", "user_id": viewer, "target_id": id} for id in traffic.anyone(5000)]
        for start in range(0, len(follows), 1000):
            await traffic.send(follows[start : start + 1000])
    found = {}
    for name, viewers, rounds in (
        ("5,000 followees", wide, 10),
        ("timeline rebuilt", traffic.anyone(200), 1),
    ):
        found[name] = {}
        for feed in ("for_you", "following"):
            await traffic.send(
                [{"type": "follow", "user_id": id, "target_id": traffic.new_id()} for id in viewers]
            )
            found[name][feed] = summary(await traffic.in_turn(asks(viewers * rounds, feed=feed)))
    return found


async def events(traffic, seconds):
    found = {}
    for size, batches in ((1, 1000), (100, 150), (1000, 40)):
        made = traffic.events(size * batches)
        stored, took = await traffic.closed_loop(
            traffic.send, [made[start : start + size] for start in range(0, len(made), size)], 4
        )
        found[size] = sum(stored) / took
    return {"events_per_second": found}
