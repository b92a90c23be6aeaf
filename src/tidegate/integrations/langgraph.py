"""Run a LangGraph agent or graph within the current ticket's deadline.

agent = create_agent(model, tools, middleware=[Pacing()])
answer = await run(agent, prompt, max_steps=20, cheap_model=small)
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel

from .._config.durations import Duration
from .._config.errors import DeadlineExceeded
from .pace import MAX_STEPS, WRAP_UP, Answer, Pace

__all__ = ["Answer", "Pacing", "run"]

# The compiled graph and its middleware are shared, so a run's own state travels in its context.
_pace: ContextVar[Pace[BaseChatModel] | None] = ContextVar("tidegate.pace", default=None)


async def run(
    agent: Pregel[Any, Any, Any, Any],
    prompt: Any,
    *,
    max_steps: int = MAX_STEPS,
    cheap_model: BaseChatModel | None = None,
    wrap_up: Duration | None = None,
    margin: Duration | None = None,
    **options: Any,
) -> Answer[Any]:
    """`agent.ainvoke(prompt, **options)`, wrapped up before time or steps run out. Text becomes a user's message.

    A graph without `Pacing` cannot be told to wrap up. It is stopped, and its last state is the partial answer.
    """
    if not isinstance(cheap_model, BaseChatModel | None):
        raise TypeError(f"cheap_model={cheap_model!r} must be a chat model: make one with init_chat_model")
    paced = "Pacing.before_agent" in agent.nodes
    if not paced and (cheap_model is not None or wrap_up is not None):
        raise ValueError("cheap_model and wrap_up need an agent from create_agent(..., middleware=[Pacing()])")
    pace = Pace(max_steps, cheap_model, wrap_up, margin, GraphRecursionError)
    if isinstance(prompt, str):
        prompt = {"messages": [HumanMessage(prompt)]}
    if not paced:
        return await _last_state(agent, prompt, pace, max_steps, options)
    with _paced_by(pace):
        async with pace.ceiling():
            state = await agent.ainvoke(prompt, **options)
    output = state.get("structured_response")
    return pace.answer(state["messages"][-1].text if output is None else output, state)


async def _last_state(
    graph: Pregel[Any, Any, Any, Any], given: Any, pace: Pace[BaseChatModel], max_steps: int, options: dict[str, Any]
) -> Answer[Any]:
    options["config"] = {**(options.get("config") or {}), "recursion_limit": max_steps}
    options.setdefault("output_keys", graph.output_channels)
    state = None
    try:
        async with pace.ceiling():
            async for state in graph.astream(given, stream_mode="values", **options):  # noqa: B007
                pass
    except (DeadlineExceeded, GraphRecursionError):
        if state is None:
            raise
        return Answer(state, True, state)
    return Answer(state, False, state)


@contextmanager
def _paced_by(pace: Pace[BaseChatModel] | None) -> Iterator[None]:
    token = _pace.set(pace)
    try:
        yield
    finally:
        _pace.reset(token)


class Pacing(AgentMiddleware[Any, Any, Any]):
    """Lets `run` steer an agent from `create_agent`. List it first. Outside `run` it does nothing."""

    def before_agent(self, state: Any, runtime: Any) -> None:
        """Adds the node by which `run` knows a paced agent."""

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        """Spares that node a thread."""

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return handler(request)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        if (pace := _pace.get()) is not None:
            pace.step()
            if pace.model is not None:
                request = request.override(model=pace.model)
            if pace.wrapping_up:
                request = request.override(messages=[*request.messages, HumanMessage(WRAP_UP)])
                # Structured output overrules tool_choice, so there the tools themselves have to go.
                structured = request.response_format is not None
                request = request.override(tools=[]) if structured else request.override(tool_choice="none")
        return await handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        if (pace := _pace.get()) is None:
            return await handler(request)
        call = request.tool_call

        def instead(note: str) -> ToolMessage:
            return ToolMessage(note, tool_call_id=call["id"], name=call["name"], status="error")

        with _paced_by(None):  # an agent inside the tool must not spend this run's steps
            return await pace.tool(lambda: handler(request), instead)
