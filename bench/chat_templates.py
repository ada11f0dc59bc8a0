"""Holds reasoning and tool calls against real chat templates: what each one writes must be read back.

python -m bench.chat_templates PATH/TO/llama.cpp/models/templates
"""

import json
import random
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from lanec.base.errors import Error, Notice
from lanec.base.json_values import Json
from lanec.lanes.text.history import checked_messages, fitted
from lanec.lanes.text.probes import TAG, after_question, attempt, common_start, until_end
from lanec.lanes.text.reasoning.effort import switches_of
from lanec.lanes.text.reasoning.markers import Place, thoughts_of
from lanec.lanes.text.tokenizer import Tokenizer, find_tokenizer, required
from lanec.lanes.text.tool_calls.dialect import dialect_of
from lanec.lanes.text.tool_calls.prompt import with_tools
from lanec.lanes.text.turn import Turn

# The templates come without vocabularies, so each gets one of bytes and of the tags that it writes.
ENDS = [
    "</s>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|END_OF_TURN_TOKEN|>",
    "<seed:eos>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
    "[e~[",
    "<｜end▁of▁sentence｜>",
    "<end_of_sentence>",
    "<|end_of_msg|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|eot|>",
    "<SPECIAL_12>",
    "<sep>",
    "<|role_end|>",
    "</assistant>",
    "<｜hy_eos:opensource｜>",
    "<|tool_response>",
    "<|ifm|im_end|>",
    "<|content_model_end_sampling|>",
]
PROPERTIES: Json = {
    "text": {"type": "string"},
    "digits": {"$ref": "#/$defs/digits"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "on": {"type": "boolean"},
    "names": {"type": "array", "items": {"type": "string"}},
    "place": {"type": "object", "properties": {"zip": {"type": "string"}, "floor": {"type": "integer"}}},
}
PROPERTIES["place"]["additionalProperties"] = {"type": "string"}
PROPERTIES = {key: schema | {"description": "A value."} for key, schema in PROPERTIES.items()}
DEFINITIONS = {"digits": {"type": "string", "enum": ["12", "34"]}}
SHAPE = {"type": "object", "properties": PROPERTIES, "$defs": DEFINITIONS}
ARGUMENTS = {"text": 'It\'s "é", <b>\n  {x: (1)}', "digits": "12", "count": -7, "ratio": 0.5, "on": True}
ARGUMENTS |= {"names": ["a b", "5"], "place": {"zip": "0150", "floor": 3}}
CALLS = [("search", ARGUMENTS), ("search_all", {})]
SMALL = {
    "digits": PROPERTIES["digits"],
    "on": PROPERTIES["on"],
    "code": {"type": "string", "pattern": "^[0-9]{2}$", "description": "A code."},
}
FORCED = SHAPE | {"properties": SMALL, "required": ["digits", "code"], "additionalProperties": False}
QUESTION = {"role": "user", "content": "probe_question"}
THOUGHT, ANSWER = "First 1 < 2.\n\nThen more.", "It is 09:14."
REASONS = r"</think>|reasoning_content|\[THINK\]|<\|inner_prefix|FINAL RESPONSE|\.thinking|\.reasoning\b|<channel\|>"
SWITCHES = r"if[^%]*(enable_thinking|\bthinking is|thinking_mode|thinking_budget)|reasoning_(effort|strength)"


def tokenizer_of(template: str, marked: bool) -> Tokenizer:
    tags = [tag for tag in re.findall(TAG, template) if marked and re.fullmatch(r"[^'\"{}=~+\\]{5,}|<\|\"\|>", tag)]
    ends = ENDS + ["<|end|>"] * ("<|assistant|>" in template)
    special, letters = list(dict.fromkeys(["<s>", *ends, *tags])), sorted(ByteLevel.alphabet())
    given = {"model": "gpt2", "pre": "gpt-2", "merges": ["z q"], "bos_token_id": 0, "eos_token_id": 1}
    given |= {"tokens": [*special, *letters, "zq"], "token_type": [3] * len(special) + [1] * (len(letters) + 1)}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in given.items()} | {"tokenizer.chat_template": template}
    tokenizer = required(find_tokenizer(None, metadata, {}))
    tokenizer.end_tokens = frozenset(map(special.index, ends))
    return tokenizer


def tools_with(shape: Json) -> list[Json]:
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    functions = [{"name": name, "parameters": x} for (name, _), x in zip(CALLS, (shape, empty), strict=True)]
    return [{"type": "function", "function": function | {"description": "Finds."}} for function in functions]


def calling(calls: list[tuple[str, Json]], **more: Any) -> Json:
    listed = [
        {"id": f"call_{index:024}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **more}


def read(turn: Turn, text: str) -> tuple[str, str, list[tuple[str, Json]]]:
    """The reasoning, the answer and the calls, which must be the same however the text is cut."""
    results, chance = [], random.Random(0)
    for longest in (len(text) + 1, 1, 7):
        reader, rest = turn.reader(), text
        while rest:
            cut = chance.randint(longest // 2 + 1, longest) if longest <= len(text) else longest
            reader.read(rest[:cut], last=not rest[cut:])
            rest = rest[cut:]
        results.append((reader.reasoning, reader.text, [(call.name, call.arguments) for call in reader.calls]))
    assert results[0] == results[1] == results[2], results
    return results[0]


def written(tokenizer: Tokenizer, message: Json, tools: list[Json] | None, effort: str | None) -> tuple[Turn, str]:
    """A turn, and what the template writes for the message after that turn's prompt."""
    turn, thoughts = Turn(tokenizer, tools, reasoning_effort=effort), thoughts_of(tokenizer)
    prompt = tokenizer.decode(turn.prompt([QUESTION]))
    turns, listed = with_tools(tokenizer, fitted(tokenizer, checked_messages([QUESTION, message])), tools)
    text = after_question(attempt(tokenizer, turns, listed, False, **switches_of(tokenizer).variables(effort)))
    plain = after_question(attempt(tokenizer, [QUESTION, {"role": "assistant", "content": "?"}], listed, False))
    heads = [after_question(prompt), *[plain] * (not thoughts.closing)]
    text = text[max(len(common_start(text, head)) for head in heads) :]
    if thoughts.place_after(prompt) is Place.THOUGHT and THOUGHT not in text and thoughts.closing.strip() not in text:
        text = thoughts.closing + text
    ended = until_end(text, tokenizer)
    return turn, (ended if ended != text else text.removesuffix(plain.rpartition("?")[2])).rstrip()


def check_reasoning(tokenizer: Tokenizer) -> str | None:
    thoughts = thoughts_of(tokenizer)
    if not re.search(REASONS, tokenizer.template_source) and not thoughts.closing:
        return None
    assert thoughts.closing, "no markers"
    answer = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
    for message, tools in ((answer, None), (calling(CALLS[1:], reasoning_content=THOUGHT), tools_with(SHAPE))):
        turn, text = written(tokenizer, message, tools, "high")
        if THOUGHT in text:
            assert (found := read(turn, text)) == (THOUGHT, message["content"], CALLS[1:] * bool(tools)), (text, found)
            return "as it writes"
    turn = Turn(tokenizer, None, reasoning_effort="high")
    opened = thoughts.place_after(tokenizer.decode(turn.prompt([QUESTION]))) is Place.THOUGHT
    assert read(turn, thoughts.opening * (not opened) + THOUGHT + thoughts.closing + ANSWER) == (THOUGHT, ANSWER, [])
    return "by known markers"


def check_switch(tokenizer: Tokenizer) -> str | None:
    if not re.search(SWITCHES, tokenizer.template_source):
        return None
    tools = None if attempt(tokenizer, [QUESTION], None) else tools_with(SHAPE)
    off, on = (
        tokenizer.decode(Turn(tokenizer, tools, reasoning_effort=x).prompt([QUESTION])) for x in ("none", "high")
    )
    assert off != on and thoughts_of(tokenizer).place_after(off) is not Place.THOUGHT, (off[-80:], on[-80:])
    return "by its variables" if any(switches_of(tokenizer)) else "by an empty thought"


def check_calls(tokenizer: Tokenizer) -> str | None:
    dialect = dialect_of(tokenizer)
    assert dialect.form or not re.search(r"tool_calls\b", tokenizer.template_source), "its syntax is not found"
    calls = CALLS if dialect.syntax.between else CALLS[:1]
    turn, text = written(tokenizer, calling(calls), tools_with(SHAPE), None)
    _, answer, found = read(turn, text)
    assert (answer.strip(), json.dumps(found, sort_keys=True)) == ("", json.dumps(calls, sort_keys=True)), (text, found)
    return "as it writes" if dialect.form else "by a known syntax" if dialect.lists_tools else "by the generic syntax"


def check_forced(tokenizer: Tokenizer) -> str | None:
    """A model that knows nothing is led by the grammar, after a thought that drafts a call."""
    thoughts, chance = thoughts_of(tokenizer), np.random.default_rng(0)
    for choice in ("required", {"type": "function", "function": {"name": "search"}}):
        turn = Turn(tokenizer, tools_with(FORCED), choice, reasoning_effort="high")
        opened = thoughts.place_after(tokenizer.decode(turn.prompt([QUESTION]))) is Place.THOUGHT
        thought = dialect_of(tokenizer).syntax.write([{"name": "search", "arguments": {}}]).strip() * bool(
            thoughts.closing
        )
        thought = "Hm." if thoughts.channels or thoughts.closing[:9].strip() in thought else thought
        start = (thoughts.opening * (not opened) + thought + thoughts.closing.strip()) * bool(thoughts.closing)
        constraint, ids = turn.constraint(tokenizer.size), tokenizer.encode(start, special=False)
        assert constraint is not None
        for token in ids:
            constraint.accept(token)
        while not constraint.finished and len(ids) < 3000:
            ids.append(int(constraint.mask(chance.standard_normal(tokenizer.size, np.float32)).argmax()))
            constraint.accept(ids[-1])
        reasoning, answer, calls = read(turn, text := until_end(tokenizer.decode(ids), tokenizer))
        assert (reasoning, answer) == (thought * bool(start), "") and calls, text
        for name, given in calls:
            fits = given.get("digits") in ("12", "34") and re.fullmatch("[0-9]{2}", given["code"])
            assert fits if name == "search" else (choice, given) == ("required", {}), text
    return "held to the schema"


def check_history(tokenizer: Tokenizer) -> str | None:
    message = calling(CALLS, content="said_1", reasoning_content="Hm.")
    message["tool_calls"][1]["function"]["arguments"] = '{"text": "cut sh'
    results = [{"role": "tool", "tool_call_id": call["id"]} for call in message["tool_calls"]]
    roles = [{"role": role} for role in ("system", "developer", "user", "user")]
    later = [{"role": role} for role in ("system", "assistant", "developer", "user")]
    messages = [{"content": f"text_{index}"} | one for index, one in enumerate([*roles, message, *results, *later])]
    prompt = tokenizer.decode(Turn(tokenizer, tools_with(SHAPE)).prompt(messages))
    wanted = [one["content"] for one in messages if "tool_calls" not in one]
    assert not (missing := [text for text in wanted if text not in prompt]), missing
    assert re.search(".*".join(wanted[2:]), prompt, re.DOTALL), "out of order"  # a template may move the system's
    begun = [QUESTION, {"role": "assistant", "content": "It is "}]
    assert tokenizer.decode(Turn(tokenizer, tools_with(SHAPE), continue_final_message=True).prompt(begun)).endswith(
        "It is "
    )
    return "whole and in order"


CHECKS: dict[str, Callable[[Tokenizer], str | None]] = {
    "reasoning is parsed": check_reasoning,
    "the switch is set": check_switch,
    "calls are read back": check_calls,
    "forced calls are": check_forced,
    "an untidy history is written": check_history,
}


def main(folder: Path) -> int:
    warnings.simplefilter("ignore", Notice)
    paths = sorted(folder.glob("*.jinja"))
    outcomes: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        tokenizers = [tokenizer_of(path.read_text(), marked) for marked in (True, False)]
        for title, check in CHECKS.items():
            try:
                outcome, _ = map(check, tokenizers)
            except (AssertionError, Error) as fault:
                outcome = "FAILS"
                print(f"{path.stem}: {title}: {str(fault)[:700]}")
            if outcome:
                outcomes.setdefault((title, outcome), []).append(path.stem)
    print(f"\nOf {len(paths)} templates:")
    for (title, outcome), names in sorted(outcomes.items()):
        print(f"{len(names):3} {title} {outcome}" + f": {', '.join(names)}" * (len(names) < 20))
    return int(not paths or any(outcome == "FAILS" for _, outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
