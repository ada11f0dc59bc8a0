"""One conversation, written for each of the three chat APIs."""

import json

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
TOOLS = {
    CHAT: [{"type": "function", "function": WEATHER}],
    RESPONSES: [{"type": "function", **WEATHER}],
    MESSAGES: [{"name": "weather", "description": "Looks outside.", "input_schema": CITY}],
}


def body_for(path, system, steps):
    """`system` is a list of texts. A step is a user's text, or an assistant's thought, city and the tool's result."""
    items = []
    for number, step in enumerate(steps):
        is_text = isinstance(step, str)
        items += [{"role": "user", "content": step}] if is_text else CALLS[path](f"call_{number}", *step)
    parts = [{"type": "text", "text": text} for text in system]
    fields = {
        CHAT: {"messages": [{"role": "system", "content": parts}] * bool(system) + items},
        RESPONSES: {"instructions": "\n".join(system), "input": items},
        MESSAGES: {"system": parts, "messages": items},
    }
    return fields[path] | {"tools": TOOLS[path]}


def cached_tokens(path, reply):
    usage = reply["usage"]
    if path == MESSAGES:
        return usage["cache_read_input_tokens"]
    return usage["prompt_tokens_details" if path == CHAT else "input_tokens_details"]["cached_tokens"]


def recorded_prompts(engine):
    """A list that gets the ids of each prompt that the engine is given."""
    prompts, submit = [], engine.submit
    engine.submit = lambda prompt, **options: prompts.append(prompt) or submit(prompt, **options)
    return prompts


def _chat(id, thought, city, result):
    call = {"id": id, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
    answer = {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]}
    return [answer, {"role": "tool", "tool_call_id": id, "content": result}]


def _responses(id, thought, city, result):
    reasoning = {"type": "reasoning", "id": id, "summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
    call = {"type": "function_call", "call_id": id, "name": "weather", "arguments": json.dumps({"city": city})}
    return [*[reasoning] * bool(thought), call, {"type": "function_call_output", "call_id": id, "output": result}]


def _messages(id, thought, city, result):
    thinking = [{"type": "thinking", "thinking": thought, "signature": "x"}] * bool(thought)
    call = {"type": "tool_use", "id": id, "name": "weather", "input": {"city": city}}
    returned = {"type": "tool_result", "tool_use_id": id, "content": result}
    return [{"role": "assistant", "content": [*thinking, call]}, {"role": "user", "content": [returned]}]


CALLS = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}
