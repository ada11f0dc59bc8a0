"""Respells the fields of other servers' dialects as ours, and refuses those that would change the answer in vain."""

from __future__ import annotations

import difflib
import json
import re
from itertools import islice
from typing import Any

from lanec.base.errors import FieldError, UnknownField
from lanec.base.json_values import Json

ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "guided_grammar": "grammar",
}
# What cannot be done, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typical", "tfs_z", "tfs", "best_of", "num_beams"), (1,)),
    "encoder_repetition_penalty": (1,),
    **dict.fromkeys(("mirostat", "mirostat_mode", "top_a", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("dynatemp_range", "smoothing_factor", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "safe_prompt", "grammar_lazy"), (False,)),
    **dict.fromkeys(("bad_words", "banned_strings", "allowed_token_ids", "logits_processors"), ([],)),
    **dict.fromkeys(("documents", "functions", "lora"), ([],)),
    **dict.fromkeys(("audio", "moderation", "prompt_logprobs", "truncate_prompt_tokens", "structural_tag"), ()),
    "compaction": (),
    **dict.fromkeys(("suffix", "chat_template"), ("",)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("reasoning_budget", "thinking_budget", "thinking_token_budget"), (-1,)),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
HINTS = {"functions": "give `tools`", "function_call": "give `tool_choice`", "chat_template": "see `--chat-template`"}
# A name that is nearly one of these is a slip, which would change the answer without a word.
GUARDED = ["temperature", "max_tokens", "min_tokens", "max_completion_tokens", "presence_penalty", "frequency_penalty"]
GUARDED += ["repetition_penalty", "logit_bias", "response_format", "tool_choice", "reasoning_effort", "cache_salt"]
GUARDED += ["top_p", "top_k", "min_p", "tools", "grammar", "stream"]
# The same two, for embeddings and reranking, and for transcriptions, whose form holds only text.
UNSUPPORTED_FOR_TEXTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("input_type", "task", "task_type", "instruction", "instruct"), ("",)),
    **dict.fromkeys(("normalize", "normalized", "embd_normalize", "output_dimension", "top_k", "truncation"), ()),
    **dict.fromkeys(("use_activation", "activation", "add_special_tokens"), (True,)),
    **dict.fromkeys(("late_chunking", "raw_scores", "return_multivector", "return_embeddings"), (False,)),
    **dict.fromkeys(("output_dtype", "embedding_type", "embed_dtype"), ("float", "float32")),
    **dict.fromkeys(("truncation_side", "truncation_direction", "chat_template_kwargs", "max_tokens_per_query"), ()),
    "endianness": ("native", "little"),
}
HINTS |= dict.fromkeys(("input_type", "task", "task_type"), "give `prompt_name`")
HINTS |= {"output_dimension": "give `dimensions`", "top_k": "give `top_n`", "truncation": "give `truncate`"}
GUARDED_FOR_TEXTS = ["truncate", "prompt_name", "dimensions", "encoding_format", "top_n", "return_documents"]
UNSUPPORTED_FOR_SPEECH: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references", "hotwords", "to_language"), ("",)),
    **dict.fromkeys(("translate", "diarize", "vad_filter", "word_timestamps", "no_timestamps"), ("false",)),
    **dict.fromkeys(("beam_size", "best_of", "repetition_penalty"), ("1",)),
    **dict.fromkeys(("offset_t", "duration", "max_len", "frequency_penalty", "presence_penalty"), ("0",)),
}
GUARDED_FOR_SPEECH = ["language", "prompt", "response_format", "temperature", "timestamp_granularities"]
NEARLY, MOST_COMPARED = 0.88, 100
BUDGETS = ((2048, "low"), (16384, "medium"))  # a thought's budget below each number of tokens is that effort
FUNCTION_KEYS = ("name", "description", "parameters", "strict")


def respelt(body: Json) -> Json:
    """A body of chat completions or completions, in our own fields. Those that nobody knows stay, and are not read."""
    body = {key: value for key, value in body.items() if value is not None}
    refuse_unsupported({key: x for key, x in body.items() if key not in ALIASES}, UNSUPPORTED, GUARDED)
    for alias, name in ALIASES.items():
        if alias in body:
            _give(body, name, body.pop(alias), alias)
    for name, off in (("top_k", 0), ("seed", None)):
        if body.get(name) == -1:
            body[name] = off
    if body.get("do_sample") is False:
        body["temperature"] = 0
    if isinstance(stops := body.get("stop"), str | list):
        body["stop"] = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop != ""]
    if isinstance(pairs := body.get("logit_bias"), list) and all(isinstance(x, list) and len(x) == 2 for x in pairs):
        body["logit_bias"] = {str(token): -100 if bias is False else bias for token, bias in pairs}
    if (effort := _effort(body)) is not None:
        body.setdefault("reasoning_effort", effort)
    if isinstance(tools := body.get("tools"), list):
        body["tools"] = [_tool(tool) for tool in tools if not _is_hosted(tool)]
    if body.get("tool_choice") == "any":
        body["tool_choice"] = "required"
    _respell_penalty_window(body)
    _respell_constraints(body)
    return body


def effort_of(thinking: Any) -> str | None:
    """Anthropic's `thinking` as a `reasoning_effort`. None leaves it to the model."""
    match thinking:
        case {"type": "disabled"}:
            return "none"
        case {"type": "enabled", "budget_tokens": int(budget)}:
            return next((effort for most, effort in BUDGETS if budget < most), "high")
        case {"type": "enabled"}:
            return "medium"
    return None


def refuse_unsupported(body: Json, unsupported: dict[str, tuple[Any, ...]], guarded: list[str]) -> None:
    for name, harmless in unsupported.items():
        if body.get(name) not in (None, *harmless) and (name, body[name]) != ("best_of", body.get("n")):
            raise UnknownField(name, HINTS.get(name, "leave it out"))
    for name in islice((name for name in body if name not in guarded), MOST_COMPARED):
        for meant in difflib.get_close_matches(name[:100].lower(), guarded, n=1, cutoff=NEARLY):
            raise UnknownField(name[:100], f"did you mean `{meant}`?")


def _give(body: Json, name: str, value: Any, source: str) -> None:
    if body.setdefault(name, value) != value:
        raise FieldError(name, f"`{name}` and `{source}` differ", "give one of them")


def _effort(body: Json) -> Any:
    match body:
        case {"reasoning": {"effort": str(effort)}}:
            return effort
        case {"reasoning": {"enabled": bool(on)}} | {"enable_thinking": bool(on)} | {"think": bool(on)}:
            return "medium" if on else "none"
        case {"reasoning": {"max_tokens": int(budget)}}:
            return effort_of({"type": "enabled", "budget_tokens": budget})
        case {"think": str(effort)}:
            return effort
    return effort_of(body.get("thinking"))


def _is_hosted(tool: Any) -> bool:
    return (
        isinstance(tool, dict) and isinstance(tool.get("type"), str) and tool["type"] not in ("function", "custom")
    ) and "function" not in tool


def _tool(tool: Any) -> Any:
    """Without the notes that clients add, such as `cache_control`."""
    match tool:
        case {"function": dict(function)}:
            return {"type": "function", "function": {key: function.get(key) for key in FUNCTION_KEYS}}
    return tool


def _respell_penalty_window(body: Json) -> None:
    """Our repetition penalty covers the whole context, which llama.cpp spells as -1. There, 0 turns it off."""
    window = body.get("repeat_last_n", -1)
    if window == 0:
        body["repetition_penalty"] = 1
    elif window != -1 and body.get("repetition_penalty", 1) != 1:
        raise UnknownField("repeat_last_n", "the penalty covers the whole context: give -1, or leave it out")


def _respell_constraints(body: Json) -> None:
    if body.get("grammar") == "":
        del body["grammar"]
    match body.get("response_format"):
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:
            body["response_format"] = _format(schema)
    given = {name: body.get(name) for name in ("json_schema", "guided_json", "guided_regex", "guided_choice")}
    if isinstance(outputs := body.get("structured_outputs"), dict):
        given |= {f"structured_outputs.{key}": outputs.get(key) for key in ("json", "regex", "choice", "grammar")}
        given["structured_outputs.json"] = {"type": "object"} if outputs.get("json_object") else outputs.get("json")
        given["structured_outputs.structural_tag"] = outputs.get("structural_tag")
    for source, value in given.items():
        match re.split("[._]", source)[-1], value:
            case _, None:
                pass
            case "schema" | "json", _:
                _give(body, "response_format", _format(value), source)
            case "grammar", _:
                _give(body, "grammar", value, source)
            case "regex", str():
                escaped = re.sub(r"\\.|/|\n", lambda x: {"/": r"\/", "\n": r"\n"}.get(x[0], x[0]), value)
                _give(body, "grammar", f"start: /{escaped}/", source)
            case "choice", [_, *_] if all(isinstance(text, str) for text in value):
                choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in value)
                _give(body, "grammar", f"start: {choices}", source)
            case _:
                raise FieldError.unusable(source, "only a schema, a grammar, a regex or a list of strings is followed")


def _format(schema: Any) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
