"""Serving a release until stopped, and moving to the live one without dropping a request."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from xtrain_dagster.apps.serving.billing.terms import Terms
from xtrain_dagster.apps.serving.capture.settings import RecipeWatch
from xtrain_dagster.apps.serving.capture.writer import CaptureWriter
from xtrain_dagster.apps.serving.front import Front
from xtrain_dagster.apps.serving.model_server import start_server, why_not_own_server
from xtrain_dagster.apps.serving.readiness import check_answers
from xtrain_dagster.apps.serving.served_model import ServedModel
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.ports import held_port, require_free_port
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.released import Released, open_release

POLL_SECONDS = 0.5
DRAIN_SECONDS = 600
RETRY_SECONDS = 300


@dataclass(frozen=True)
class Service:
    registry: Registry
    device: Device
    logs: Path
    follow: bool
    show: Callable[[str], None]
    recipe: RecipeWatch
    terms: Terms | None = None
    """What to charge."""

    def say(self, message: str) -> None:
        with contextlib.suppress(OSError):  # The terminal may be a file on a full disk.
            self.show(message)

    def run(self, release: Released, host: str, port: int, guard: Guard) -> None:
        require_free_port(host, port)
        logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(self._serve(release, host, port, guard))

    async def _serve(self, release: Released, host: str, port: int, guard: Guard) -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with contextlib.AsyncExitStack() as stack:
            paid = None
            if self.terms:  # Before the model's server, which takes minutes to start.
                from xtrain_dagster.apps.serving.paid import charging  # It loads x402, an extra.

                paid = await stack.enter_async_context(charging(self.terms, self.say))
            with held_port(host, port):
                capture = CaptureWriter(self.recipe, self.say)
                await asyncio.to_thread(capture.start)
                stack.push_async_callback(asyncio.to_thread, capture.stop)
                front = Front(await self._start(release), paid, capture)
            stack.push_async_callback(lambda: front.served.server.stop())  # The one current then.
            app = front.application(guard)
            runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
            stack.push_async_callback(runner.cleanup)
            await runner.setup()
            require_free_port(host, port)  # again, for loading can take minutes
            site = web.TCPSite(runner, host, port)
            await site.start()
            self.say(f"Serving {release.bundle.served_name} at {site.name}/v1")
            if prompt := release.answering.system_prompt:
                self.say(f"A request without a system prompt gets this one: {prompt}")
            await self._watch(front)

    async def _start(self, release: Released) -> ServedModel:
        number, backend = release.listing.number, release.bundle.serve.backend
        reason = why_not_own_server(release, self.device)
        program = f"xtrain's decoder, not {backend}, because {reason}" if reason else backend
        self.say(f"Starting release {number} on {program}.")
        if release.listing.verdict == "ungated":
            self.say(f"Release {number} is ungated: no task or validation set judged it.")
        server = start_server(release, self.device, self.logs, share_cards=self.follow)
        try:
            for notice in server.notices:
                self.say(notice)
            served = await asyncio.to_thread(ServedModel, server, charges=self.terms is not None)
            await server.process.wait_until_up(f"release {number}")
            self.say(f"Release {number} is ready: {await check_answers(served)}.")
        except BaseException:
            await server.stop()
            raise
        return served

    async def _watch(self, front: Front) -> None:
        clock, retry_at = asyncio.get_running_loop().time, dict[int, float]()
        while front.served.server.process.is_running:
            await asyncio.sleep(POLL_SECONDS)
            current = front.served.release.listing.number
            live = (self.registry.live_number() if self.follow else None) or current
            if live == current or clock() < retry_at.get(live, 0):
                continue
            try:
                served = await self._start(open_release(self.registry.folder(live)))
            except (XtrainError, OSError) as error:
                retry_at[live] = clock() + RETRY_SECONDS
                self.say(f"Staying on release {current}. {error}")
                continue
            if self.registry.live_number() not in (live, None):
                self.say(f"Staying on release {current}, since release {live} is no longer live.")
                await served.server.stop()
                continue
            old, front.served = front.served.server, served
            self.say(f"Moved from release {current} to release {live}.")
            try:
                deadline = clock() + DRAIN_SECONDS
                while old.in_flight and clock() < deadline:
                    await asyncio.sleep(0.1)
            finally:
                await old.stop()
        raise front.served.server.process.failure("The model's server stopped by itself")


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs the bytes that it cannot parse, such as a body past a wrong Content-Length."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
