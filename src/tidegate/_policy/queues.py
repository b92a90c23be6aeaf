"""A class's waiters, and the indexes that keep them in order."""

from collections import OrderedDict

from . import order
from .flows import ClassState, Flow, Request
from .tally import OLDEST_ARRIVAL, WAITING, WAITING_RETRIES


def add(request: Request, first: bool) -> None:
    flow, request_class = request.flow, request.route.request_class
    if not flow.queues:
        flow.queues = (OrderedDict(), OrderedDict())
    for queue in (flow.queues[request.is_retry], request_class.waiters):
        queue[request] = None
        if first:
            queue.move_to_end(request, last=False)
    request_class.queued_flows[flow] = flow.owner.queued_flows[flow] = None
    _count(request, 1)


def remove(request: Request) -> None:
    flow, request_class = request.flow, request.route.request_class
    del flow.queues[request.is_retry][request]
    del request_class.waiters[request]
    if not any(flow.queues):
        del request_class.queued_flows[flow], flow.owner.queued_flows[flow]
        flow.route.to_start.remove(flow)
        flow.route.to_shed.remove(flow)
    _count(request, -1)


def next_flow(request_class: ClassState) -> Flow:
    """The flow whose first waiter starts next, of those that have one in this worker."""
    flows = [flow for route in request_class.backlogged_routes if (flow := route.to_start.first())]
    if len(flows) == 1:
        return flows[0]
    favoured = order.favoured_routes(request_class.backlogged_routes)

    def place(flow: Flow) -> order.Key:
        is_retry, arrived = flow.first_place()
        return order.to_start(flow, is_retry, arrived, flow.route in favoured)

    return min(flows, key=place)


def last_flows(request_class: ClassState) -> list[Flow]:
    """On each route, the flow of this worker whose last waiter is the first to be shed."""
    return [flow for route in request_class.backlogged_routes if (flow := route.to_shed.first())]


def refile(flow: Flow) -> None:
    """Bring the indexes up to date after a change to a flow whose tenant has, or had, waiters."""
    route, has_waiters = flow.route, flow.waiting > 0
    request_class = route.request_class
    held = flow.held if has_waiters else 0
    route.backlogged += has_waiters - flow.is_counted
    route.backlogged_held += held - flow.counted_held
    flow.is_counted, flow.counted_held = has_waiters, held
    if route.waiting:
        request_class.backlogged_routes[route] = None
    else:
        request_class.backlogged_routes.pop(route, None)
    for each in flow.owner.queued_flows:
        each.route.to_start.put(each, order.to_start(each, *each.first_place()))
        each.route.to_shed.put(each, order.to_shed(each, *each.last_place()))


def _count(request: Request, change: int) -> None:
    flow, request_class = request.flow, request.route.request_class
    tally = request_class.tally
    flow.waiting += change
    flow.owner.waiting += change
    flow.route.waiting += change
    request_class.waiting += change
    tally[WAITING] += change
    if request.is_retry:
        flow.retries += change
    if request.attempt > 1:
        tally[WAITING_RETRIES] += change
    if request_class.waiters:
        tally[OLDEST_ARRIVAL] = next(iter(request_class.waiters)).arrived
    refile(flow)
