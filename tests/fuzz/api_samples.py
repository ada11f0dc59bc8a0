"""Valid bodies for the Responses and Messages APIs, and chats in other servers' dialects."""

from tests.fuzz.body_samples import chat, schema, several, shared, some, text

FILE = "data:text/plain;base64,YQ=="


def responses(random):
    def part():
        return pick([*[{"type": "input_text", "text": text(random)}] * 9, {"type": "input_file", "file_data": FILE}])

    def item():
        call = {"call_id": "abc", "name": "get", "namespace": "box"}
        return pick(
            [
                {"role": pick(["user", "user", "developer", "assistant"]), "content": pick([text(random), [part()]])},
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text(random)}]},
                {"type": "function_call", **call, "arguments": '{"a": 1}'},
                {"type": "custom_tool_call", **call, "input": text(random)},
                {"type": "function_call_output", "call_id": "abc", "output": pick([text(random), [part()]])},
                {"type": "web_search_call", "id": "a"},
            ]
        )

    pick = random.choice
    get = {"type": "function", "name": "get", "parameters": schema(random, 1), "strict": random.random() < 0.3}
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}}
    fields = {
        "instructions": lambda: text(random),
        "reasoning": lambda: {"effort": "low"},
        "text": lambda: {"format": {"type": "json_schema", "schema": schema(random)}},
        "include": lambda: ["message.output_text.logprobs"],
    }
    body = {"input": pick([text(random), several(random, item, 1, 5)]), **shared(random), **some(random, fields)}
    if "grammar" not in body and random.random() < 0.6:
        allowed = {"type": "allowed_tools", "mode": "required", "tools": [patch]}
        body["tools"] = [get, patch, {"type": "namespace", "name": "box", "tools": [get]}, {"type": "web_search"}]
        body["tool_choice"] = pick(["auto", "required", {"type": "function", "name": "get"}, allowed])
    return body


def messages(random):
    def message():
        words = {"type": "text", "text": text(random)}
        asked = [
            {"type": "tool_result", "tool_use_id": "abc", "content": [words], "is_error": True},
            {"type": "document", "title": "a", "source": {"type": "content", "content": [words]}},
            {"type": "search_result", "title": "a", "source": "b", "content": [words]},
        ]
        call = {"type": "tool_use", "id": "abc", "name": "get", "input": {"a": [1]}}
        role, blocks = pick([("user", asked), ("assistant", [{"type": "thinking", "thinking": text(random)}, call])])
        return {"role": role, "content": pick([text(random), several(random, lambda: pick([words, *blocks]))])}

    pick = random.choice
    fields = {
        "system": lambda: [{"type": "text", "text": f"x-anthropic-billing-header: cch=1;{text(random)}"}],
        "thinking": lambda: pick([{"type": "enabled", "budget_tokens": 1024}, {"type": "disabled"}]),
        "output_config": lambda: {"effort": "max", "format": {"type": "json_schema", "schema": schema(random)}},
        "metadata": lambda: {"user_id": "a"},
    }
    body = {"messages": several(random, message), **shared(random), **some(random, fields)}
    if "grammar" not in body and random.random() < 0.6:
        body["tools"] = [{"name": "get", "input_schema": schema(random, 1), "input_examples": [{}]}, {"type": "bash"}]
        body["tool_choice"] = pick([{"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "get"}])
    return body


def dialect(random):
    keyed = {"propertyNames": {"$ref": "#/$defs/a"}, "$defs": {"a": {"enum": ["x", text(random)]}}}
    unique = {"items": {"enum": [1, 2], "format": "path"}, "uniqueItems": True}
    fields = {
        "min_tokens": lambda: 1,
        "stop_token_ids": lambda: [5, 70],
        "repeat_last_n": lambda: random.choice([-1, 0]),
        "logit_bias": lambda: [[5, False]],
        "reasoning": lambda: {"max_tokens": 100},
        "guided_json": lambda: random.choice([keyed, unique]),
        "structured_outputs": lambda: random.choice([{"regex": "a/+"}, {"choice": [text(random)]}]),
    }
    return chat(random) | some(random, fields)
