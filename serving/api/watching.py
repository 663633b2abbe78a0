"""The routes for operators."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import PlainTextResponse

from ...candidates.delivery.worker import delivery_status, observe_delivery
from ...data.errors import FeedloomError
from ...rankers.visibility import Reader
from ..metrics import registry, timeline_hit_rate
from ..reports import load_reports
from ..status import active_users
from . import shapes
from .calls import Admin, Door, ServerReads
from .openapi import PUBLIC
from .replies import reply

router = APIRouter(tags=["operations"])


@router.get("/api/status", response_model=shapes.Status)
async def read_status(call: Admin) -> Response:
    """What the console shows of the server's health."""
    services = call.services

    def status(reader: Reader) -> dict[str, Any]:
        delivery = delivery_status(services.store, services.cache)
        return {
            "lag_seconds": delivery["lag_seconds"],
            "timeline_hit_rate": timeline_hit_rate(),
            "model": services.models.status(),
            "delivery": delivery,
            "actions": services.settings.actions,
            "active_users": active_users(reader.connection),
            "reports": load_reports(reader.connection),
        }

    return reply(await call.read(status))


@router.get("/metrics", response_class=PlainTextResponse)
async def read_metrics(call: ServerReads) -> Response:
    """Prometheus text."""

    def scrape(_: Reader) -> bytes:
        observe_delivery(call.services.store)  # here, so that the lag shows even when every worker is dead
        return generate_latest(registry())

    return Response(await call.read(scrape), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/healthz", response_model=shapes.Health, openapi_extra=PUBLIC)
async def liveness() -> Response:
    """The process answers. No engine's outage fails this."""
    return reply({"status": "alive"})


@router.get("/readyz", response_model=shapes.Health, openapi_extra=PUBLIC)
async def readiness(request: Request) -> Response:
    """The process can serve: it is not stopping, and the database answers."""
    door: Door = request.app.state.door
    if door.draining:
        raise FeedloomError("the server is stopping", "unavailable")
    await door.reads.run(door.services.store.head)
    return reply({"status": "ready"})
