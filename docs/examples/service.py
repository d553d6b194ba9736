"""A read-only API over Leviath's runs directory, and a receiver for its webhook.

The API has no authentication: add your own. The receiver needs the runs' `callback_secret`.

Usage: WEBHOOK_SECRET=... uvicorn --app-dir docs/examples service:app
"""

import os
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse, StreamingResponse

import leviath_persistence as lp

store = lp.RunStore(lp.default_runs_dir())
app = FastAPI(title="Agent runs")


@app.exception_handler(lp.PersistenceError)
def handle_persistence_error(_request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, lp.InvalidArgument):
        return JSONResponse({"detail": str(error)}, 400)
    if isinstance(error, lp.InvalidSignature):
        return JSONResponse({"detail": str(error)}, 401)
    # Other messages may contain server paths, so return only the error's type.
    status = 404 if isinstance(error, lp.RunNotFound) else 500
    return JSONResponse({"detail": type(error).__name__}, status)


# Store calls block, so these are plain functions, which FastAPI runs in its thread pool.
@app.get("/runs")
def list_runs(
    status: str | None = None,
    agent: str | None = None,
    needs_person: bool | None = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    after: str | None = None,
) -> lp.RunListing:
    return store.list_runs(
        status=status, agent=agent, needs_person=needs_person, limit=limit, after=after
    )


@app.get("/runs/{run_id}")
def get_run(run_id: str) -> lp.RunMeta:
    return store.load_meta(run_id)


@app.get("/runs/{run_id}/context")
def get_context(run_id: str) -> lp.ContextSnapshot:
    context = store.load_context(run_id)
    if context is None:
        raise HTTPException(404, "the run has no context")
    return context


@app.get("/events")
def stream_events() -> StreamingResponse:
    async def generate_events() -> AsyncIterator[str]:
        async for change in lp.watch_runs(store):
            yield f"event: {change.kind}\ndata: {change.meta.model_dump_json()}\n\n"

    return StreamingResponse(generate_events(), media_type="text/event-stream")


@app.post("/webhook", status_code=204)
async def receive_webhook(request: Request) -> None:
    signature = request.headers.get("x-leviath-signature")
    event = lp.load_webhook(await request.body(), signature, os.getenv("WEBHOOK_SECRET"))
    # Leviath retries with the same delivery_id, so this handler must be idempotent.
    print(f"run {event.run_id!r} is {event.status!s}: {event.delivery_id!r}", flush=True)
