"""Run an openai-agents agent within the current ticket's deadline.

answer = await run(agent, prompt, max_steps=20, cheap_model=small)
"""

from collections.abc import Callable
from copy import copy
from typing import Any, TypeVar, cast

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    MaxTurnsExceeded,
    Model,
    ModelSettings,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunResult,
    Tool,
    TResponseInputItem,
    handoff,
)
from agents.tool_context import ToolContext

from .._config.durations import Duration
from .pace import MAX_STEPS, WRAP_UP, Answer, Pace

__all__ = ["Answer", "run"]

Part = TypeVar("Part")


async def run(
    agent: Agent[Any],
    prompt: str | list[TResponseInputItem],
    *,
    max_steps: int = MAX_STEPS,
    cheap_model: Model | str | None = None,
    wrap_up: Duration | None = None,
    margin: Duration | None = None,
    **options: Any,
) -> Answer[RunResult]:
    """`Runner.run(agent, prompt, **options)`, wrapped up before time or steps run out."""
    if not isinstance(cheap_model, Model | str | None):
        raise TypeError(f"cheap_model={cheap_model!r} must be an agents.Model or a model's name")
    if "max_turns" in options:
        raise TypeError("max_turns would end the run without an answer: use max_steps")
    if not isinstance(prompt, str | list):
        raise TypeError("prompt must be text or a list of items: resume a RunState with Runner.run, under a ceiling")
    pace = Pace(max_steps, cheap_model, wrap_up, margin, MaxTurnsExceeded)
    config = options.pop("run_config", None)
    config = RunConfig(**config) if isinstance(config, dict) else copy(config)
    stand_ins = _StandIns(pace, config)
    try:
        async with pace.ceiling():
            result = await Runner.run(stand_ins.of(agent), prompt, max_turns=None, run_config=config, **options)
    finally:
        stand_ins.retire()
    return pace.answer(result.final_output, result)


class _StandIns:
    """One run's copies of its agents, tools and handoffs. The library's hooks can watch a call, but not change it."""

    def __init__(self, pace: Pace[Model | str], config: RunConfig | None) -> None:
        self._pace = pace
        self._config = config
        self._pairs: dict[int, tuple[object, object]] = {}

    def of(self, agent: Agent[Any]) -> Agent[Any]:
        return self._copy(agent, self._pace_agent)

    def retire(self) -> None:
        """Make the copies plain again: they live on in `result.last_agent`, and in a run that awaits approval."""
        for original, stand_in in self._pairs.values():
            stand_in.__dict__ = vars(original).copy()

    def _copy(self, original: Part, change: Callable[[Part, Part], None]) -> Part:
        if id(original) not in self._pairs:
            stand_in = copy(original)
            change(original, stand_in)
            self._pairs[id(original)] = original, stand_in
        return cast(Part, self._pairs[id(original)][1])

    def _pace_agent(self, agent: Agent[Any], stand_in: Agent[Any]) -> None:
        # The runner asks for these once a turn, before it picks the model and its settings.
        async def instructions(context: RunContextWrapper[Any], _: Agent[Any]) -> str | None:
            self._step(stand_in)
            own = await agent.get_system_prompt(context)
            return f"{own or ''}\n\n{WRAP_UP}".lstrip() if self._pace.wrapping_up else own

        # Unlike `tools`, this takes in the tools of MCP servers.
        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            tools = await agent.get_all_tools(run_context)
            return [self._copy(tool, self._pace_tool) if isinstance(tool, FunctionTool) else tool for tool in tools]

        vars(stand_in).update(instructions=instructions, get_all_tools=get_all_tools)
        handoffs = (handoff(each) if isinstance(each, Agent) else each for each in agent.handoffs)
        stand_in.handoffs = [self._copy(each, self._pace_handoff) for each in handoffs]

    def _step(self, stand_in: Agent[Any]) -> None:
        self._pace.step()
        if self._pace.model is not None:
            stand_in.model = self._pace.model
            if self._config is not None and self._config.model is not None:
                self._config.model = self._pace.model
        if self._pace.wrapping_up:
            no_tools = ModelSettings(tool_choice="none")
            stand_in.model_settings = stand_in.model_settings.resolve(no_tools)
            stand_in.reset_tool_choice = False
            if self._config is not None and self._config.model_settings is not None:
                self._config.model_settings = self._config.model_settings.resolve(no_tools)

    def _pace_tool(self, tool: FunctionTool, stand_in: FunctionTool) -> None:
        def instead(note: str) -> str:
            # The note fits no output schema, and the library would fail the run for that.
            vars(stand_in).update(output_json_schema=None, _output_type_adapter=None)
            return note

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            return await self._pace.tool(lambda: tool.on_invoke_tool(context, arguments), instead)

        stand_in.on_invoke_tool = invoke

    def _pace_handoff(self, plain: Handoff[Any, Any], stand_in: Handoff[Any, Any]) -> None:
        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.of(await plain.on_invoke_handoff(context, arguments))

        stand_in.on_invoke_handoff = invoke
