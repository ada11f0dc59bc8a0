"""Stock clients, with their default settings, each finish a tool loop of two turns against `lanec serve`.

It needs the dependency group `clients`. Arguments that it does not know go to the server.
"""

import argparse
import asyncio
import json
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from .common import chosen, say
from .scripted_chat import RESULT
from .tiny_chat import serving

TRAINED, NAME = "ibm-granite/granite-3.1-1b-a400m-instruct", "local"
QUESTION = "What is the weather in Oslo? Use the tool."
DESCRIPTION = "Gives the current weather in a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
Tool = Callable[[str], str]


class Outcome(NamedTuple):
    cities: list[str]  # that the tool was called with
    answer: str


def environment(url: str) -> dict[str, str]:
    """Points every client at the server, and switches off all that would be sent anywhere else."""
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "ANTHROPIC_BASE_URL": url,
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none"),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
        **dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "OTEL_SDK_DISABLED"), "true"),
        **dict.fromkeys(("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"), "false"),
    }


def openai_chat(tool: Tool, stream: bool) -> str:
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    function = {"name": "weather", "description": DESCRIPTION, "parameters": CITY}
    fields = {"model": NAME, "messages": messages, "tools": [{"type": "function", "function": function}]}
    with import_module("openai").OpenAI() as client:
        for _ in range(2):
            api = client.chat.completions
            reply = _final(api.stream(**fields), "get_final_completion") if stream else api.create(**fields)
            messages.append(message := reply.choices[0].message)
            for call in message.tool_calls or ():
                result = tool(**json.loads(call.function.arguments))  # type: ignore[call-arg]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def openai_responses(tool: Tool, stream: bool) -> str:
    items: list[Any] = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "name": "weather", "description": DESCRIPTION, "parameters": CITY}]
    fields = {"model": NAME, "input": items, "tools": tools}
    with import_module("openai").OpenAI() as client:
        for _ in range(2):
            api = client.responses
            reply = _final(api.stream(**fields), "get_final_response") if stream else api.create(**fields)
            items += reply.output
            for call in (item for item in reply.output if item.type == "function_call"):
                result = tool(**json.loads(call.arguments))  # type: ignore[call-arg]
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return reply.output_text


def anthropic_messages(tool: Tool, stream: bool) -> str:
    anthropic = import_module("anthropic")
    fields = {"model": NAME, "max_tokens": 1024, "messages": [{"role": "user", "content": QUESTION}]}
    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(**fields, tools=[anthropic.beta_tool(tool)], stream=stream)
        return "".join(block.text for block in runner.until_done().content if block.type == "text")


def agents_sdk(tool: Tool, stream: bool) -> str:
    agents = import_module("agents")
    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="Assistant", model=NAME, tools=[agents.function_tool(tool)])

    async def run() -> str:
        async with import_module("openai").AsyncOpenAI() as client:  # a shared one would outlive this event loop
            agents.set_default_openai_client(client, use_for_tracing=False)
            if not stream:
                return (await agents.Runner.run(agent, QUESTION)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


def pydantic_ai(provider: str, tool: Tool, stream: bool) -> str:
    async def drain(_: object, events: Any) -> None:
        async for _ in events:
            pass

    async def run() -> str:
        async with import_module("pydantic_ai").Agent(f"{provider}:{NAME}", tools=[tool]) as agent:
            return (await agent.run(QUESTION, event_stream_handler=drain if stream else None)).output

    return asyncio.run(run())


def langchain(provider: str, settings: dict[str, Any], tool: Tool, stream: bool) -> str:
    model = import_module("langchain.chat_models").init_chat_model(f"{provider}:{NAME}", **settings)
    agent = import_module("langchain.agents").create_agent(model, [tool])
    given = {"messages": [{"role": "user", "content": QUESTION}]}
    if not stream:
        return agent.invoke(given)["messages"][-1].text
    states = [state for mode, state in agent.stream(given, stream_mode=["messages", "values"]) if mode == "values"]
    return states[-1]["messages"][-1].text


def _final(manager: Any, method: str) -> Any:
    with manager as stream:
        return getattr(stream, method)()


# Each has the module that it needs.
CLIENTS: dict[str, tuple[str, Callable[[Tool, bool], str]]] = {
    "openai-chat": ("openai", openai_chat),
    "openai-responses": ("openai", openai_responses),
    "anthropic": ("anthropic", anthropic_messages),
    "agents": ("agents", agents_sdk),
    "pydantic-ai-responses": ("pydantic_ai", partial(pydantic_ai, "openai")),
    "pydantic-ai-chat": ("pydantic_ai", partial(pydantic_ai, "openai-chat")),
    "pydantic-ai-messages": ("pydantic_ai", partial(pydantic_ai, "anthropic")),
    "langchain-chat": ("langchain_openai", partial(langchain, "openai", {})),
    "langchain-responses": ("langchain_openai", partial(langchain, "openai", {"use_responses_api": True})),
    "langchain-messages": ("langchain_anthropic", partial(langchain, "anthropic", {})),
}


def tool_loop(client: str, stream: bool) -> Outcome:
    """Needs `environment`."""
    cities = []

    def weather(city: str) -> str:
        cities.append(city)
        return RESULT

    weather.__doc__ = DESCRIPTION
    return Outcome(cities, CLIENTS[client][1](weather, stream))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--client", action="append", default=[], help=f"one of {', '.join(CLIENTS)}; all by default")
    parser.add_argument("--weights", default=TRAINED)
    parser.add_argument("--stream", action="store_true")
    given, flags = parser.parse_known_args()
    failed = []
    with serving("--weights", given.weights, *flags) as server:
        os.environ.update(environment(server.url))
        for client in chosen(parser, given.client, list(CLIENTS)):
            cities, answer = tool_loop(client, given.stream)
            say(f"{client}: called with {cities}, and answered {answer!r}")
            if not (cities and "Oslo" in cities[0] and "rain" in (answer or "").lower()):
                failed.append(client)
    if failed:
        raise SystemExit(f"the tool loop was not finished by {', '.join(failed)}")


if __name__ == "__main__":
    main()
