"""Runs the app for a `cancellable` class: until it has answered, its deadline has passed or its caller has left."""

from ..errors import DeadlineExceeded
from ..gate_ticket import GateTicket
from .exchange import Exchange
from .listener import Listener
from .types import App, Message, Scope


async def run_cancellable(app: App, scope: Scope, exchange: Exchange, listener: Listener, ticket: GateTicket) -> None:
    caller_left = False

    def hang_up() -> None:
        nonlocal caller_left
        caller_left = True
        if not timer.expired():
            timer.reschedule(0)

    async def send(message: Message) -> None:
        if message["type"] != "http.response.start" and not message.get("more_body") and not timer.expired():
            # What follows the answer, such as a background task, was not promised to be safe to cancel.
            listener.on_hang_up = None
            timer.reschedule(None)
        await exchange.send(message)

    try:
        async with ticket._timeout(ticket.remaining()) as timer:
            listener.on_hang_up = hang_up
            await app(scope, exchange.receive, send)
    except TimeoutError:
        if not timer.expired():
            raise
        ticket.call_off()
        if not (caller_left and exchange.status):
            raise DeadlineExceeded("the run was cancelled") from None
    finally:
        listener.on_hang_up = None
