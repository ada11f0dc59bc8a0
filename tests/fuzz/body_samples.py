"""Valid request bodies for every route, and ways to spoil them."""

import io
import json
import re

import numpy as np
import soundfile

# A string that begins with ¤ is written into the body without its quotes.
NUMBERS = [0, 1, -1, 2, 20, 21, 128, 129, 287, 2**31 - 1, 2**31, 2**63, 2**64, -(2**63) - 1, 10**30, 10**400]
NUMBERS += [0.5, -0.0, 1e-8, 1e-46, 5e-324, 1e6, 1e38, 1e308, -1e308, 100, -100, 0.01, "¤1e999", "¤-1e999"]
NUMBERS += ["¤NaN", "¤Infinity", "¤" + "9" * 5000, "¤0." + "1" * 5000]
TEXTS = ["", " ", "\0", "\n", "\ud800", "a\udfffb", "é", "😀", "\uffff", "\ufeff", "<start>", "<end>", "<call>", "</s>"]
TEXTS += ["{{ 1 }}", "%s{}", '"', "\\", "1\n", "٣", "²", "#", "text", "object", "null", "[", "auto", "required", "{}"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
PATTERNS = ["a+", "[a-c]{2,4}", "(a|b)*c", "", "^$", r"\p{L}+", "(a{99}){99}", "((a{999}){999}){999}", r"[^\s\S]", "("]
PATTERNS += [r"(.*a){20}", r"\x00", "(?i)é", "[ab]*a[ab]{40}", r"(a)\1", "(?=a)", "a{4294967296}", r"\ud800"]
FORMATS = ["date", "time", "date-time", "email", "uuid", "ipv4", "ipv6", "hostname", "duration", "uri", "other"]
LIMITS = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "minimum", "maximum"]
LIMITS += ["exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
OPTIONS = ["lenient", "coerce_one_of", "whitespace_flexible", "whitespace_pattern", "item_separator", "key_separator"]


def some(random, makers, share=0.25):
    return {name: make() for name, make in makers.items() if random.random() < share}


def several(random, make, least=1, most=3):
    return [make() for _ in range(random.randint(least, most))]


def text(random):
    return "".join(several(random, lambda: random.choice(["a", "b", " the", " sky", "é", "hello ", "\n", "😀"]), 1, 8))


def schema(random, depth=0):
    def inner():
        return schema(random, depth + 1)

    pick, roll = random.choice, random.randrange(5 if depth > 2 else 12)
    if roll < 2:
        limits = {pick(LIMITS): pick([0, 1, 2, 3, 7, 0.25, -5, pick(NUMBERS)]) for _ in range(random.randrange(3))}
        return {"type": pick(TYPES), **limits}
    if roll < 5:
        strings = {"type": "string", **pick([{"pattern": pick(PATTERNS)}, {"format": pick(FORMATS)}])}
        reference = {"$ref": pick(["#", "#/$defs/a", "#/properties/a", "#/nothing"])}
        return pick([strings, strings, reference, {"enum": several(random, lambda: text(random))}, {"const": 7}, {}])
    if roll < 8:
        fields = {name: inner() for name in random.sample("abcd", random.randint(0, 3))}
        extras = {
            "required": lambda: list(fields),
            "additionalProperties": lambda: pick([False, False, inner()]),
            "patternProperties": lambda: {pick(PATTERNS): inner()},
            "$defs": lambda: {"a": inner()},
            "x-guidance": lambda: {pick(OPTIONS): pick([True, False, *PATTERNS[:5]])},
        }
        return {"type": "object", "properties": fields, **some(random, extras)}
    if roll < 10:
        items = pick([{"items": inner()}, {"prefixItems": several(random, inner)}])
        return {"type": "array", **items, **some(random, {"minItems": lambda: pick([1, 2, pick(NUMBERS)])})}
    return {pick(["anyOf", "anyOf", "allOf", "oneOf"]): several(random, inner)}


def grammar(random):
    gbnf, pick = random.random() < 0.3, random.choice

    def term(depth=0):
        roll = random.randrange(4 if depth > 2 else 9)
        if roll < 3:
            return pick(['"a"', '"é"', '"yes"', '""', '" sky"', "item", "[a-c]" if gbnf else "/[a-c]+/"])
        if roll == 3 and not gbnf:
            odd = ["<[1]>", "<[0-5]>", "<[^3]>", "<[*]>", "<[99999]>", "<call>", "<end>", "start", "@x", '"a".."z"']
            return pick([*odd, f"/{pick(PATTERNS)}/", f"%json {json.dumps(schema(random, 2))}"])
        if roll < 6:
            counts = ["*", "+", "?", "{2}", "{0,3}", "{999}", "{3,2}", f"{{{pick(NUMBERS[:16])}}}"]
            return f"({term(depth + 1)}){pick(counts)}"
        return "(" + pick([" ", " | "]).join(several(random, lambda: term(depth + 1), 2)) + ")"

    top = term()
    if random.random() < 0.05:
        count = pick([20, 300, 20_000])
        top = pick(["(" * count + top + ")" * count, " | ".join(f'"{n}"' for n in range(count)), '"a"? ' * count])
    if gbnf:
        return f"root ::= {top}\nitem ::= {term()}"
    mark = pick(["", "", "", "[lazy]", "[capture]", "[max_tokens=2]", '[stop="a"]', '[suffix="b"]', "[temperature=9]"])
    head = pick(["", "", "%ignore / +/\n", '%llguidance {"no_forcing": true}\n', "%import common.INT\n"])
    return f"{head}start: {top}\nitem{mark}: {term()}"


def shared(random):
    pick = random.choice
    fields = {
        "n": lambda: random.randint(1, 3),
        "stream": lambda: True,
        "stream_options": lambda: {"include_usage": True},
        "stop": lambda: pick([text(random), several(random, lambda: text(random))]),
        "temperature": lambda: pick([0, 1e-5, 0.7, 2, 1e6]),
        "top_p": random.random,
        "top_k": lambda: pick([1, 5, 1000]),
        "min_p": lambda: pick([0.1, 1]),
        "presence_penalty": lambda: random.uniform(-2, 2),
        "frequency_penalty": lambda: random.uniform(-2, 2),
        "repetition_penalty": lambda: pick([0.01, 1.3, 100]),
        "logit_bias": lambda: {str(random.randrange(266)): pick([-100, 3, 100]) for _ in range(3)},
        "ignore_eos": lambda: True,
        "model": lambda: "tiny",
        "metadata": lambda: {"a": "b"},
    }
    shaped = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema(random)}}
    rules = [{"grammar": grammar(random)}, {"response_format": pick([shaped, shaped, shaped, {"type": "json_object"}])}]
    return {"max_tokens": pick([0, 1, 4, 12, 40]), "seed": 1, **some(random, fields), **pick([{}, {}, *rules])}


def completion(random):
    ids = several(random, lambda: random.randrange(60), 1, 30)
    fields = {"echo": lambda: True, "logprobs": lambda: random.choice([0, 2, 20])}
    prompt = random.choice([text(random), text(random), ids, [ids, text(random)]])
    return {"prompt": prompt, **shared(random), **some(random, fields, 0.4)}


def chat(random):
    def message():
        call = {"id": "abc", "type": "function", "function": {"name": "get", "arguments": '{"a": [1, "é"]}'}}
        role = pick(["system", "developer", "user", "user", "assistant", "tool"])
        extras = {"assistant": {"tool_calls": [call]}, "tool": {"tool_call_id": "abc"}}.get(role, {})
        return {"role": role, "content": pick([text(random), [{"type": "text", "text": text(random)}]]), **extras}

    def tool(name):
        fields = {"parameters": lambda: schema(random, 1), "strict": lambda: True, "description": lambda: text(random)}
        return {"type": "function", "function": {"name": name, **some(random, fields, 0.6)}}

    pick = random.choice
    body = {"messages": several(random, message), **shared(random)}
    if random.random() < 0.25:
        body |= {"logprobs": True, "top_logprobs": pick([0, 3])}
    if "grammar" not in body and random.random() < 0.6:
        choice = pick(["auto", "none", "required", "required", {"type": "function", "function": {"name": "get"}}])
        tools = [tool(name) for name in ["get", "get.all"][: random.randint(1, 2)]]
        body |= {"tools": tools, "tool_choice": choice, "parallel_tool_calls": random.random() < 0.6}
    return body


def embedding(random):
    given = random.choice([text(random), several(random, lambda: text(random)), [2, 5, 3], [[2, 3], [2, 5]]])
    fields = {"encoding_format": lambda: "base64", "truncate": lambda: True, "dimensions": lambda: 32}
    return {"input": given, **some(random, fields, 0.4)}


def rerank(random):
    documents = several(random, lambda: random.choice([text(random), {"text": text(random)}]), 0, 4)
    fields = {"top_n": lambda: 2, "return_documents": lambda: True, "truncate": lambda: True}
    return {"query": text(random), "documents": documents, **some(random, fields, 0.5)}


def odd_value(random, old):
    """Mostly of the old value's own type, so that it gets past the first check."""
    pick = random.choice
    count = pick([3, 3, 60, 60, 300, 300, 3000, 100_000])
    if random.random() < 0.7:
        match old:
            case bool():
                return not old
            case int() | float():
                return pick(NUMBERS)
            case str():
                at = random.randint(0, len(old))
                return pick(
                    [
                        pick(TEXTS),
                        old[:at] + pick(TEXTS) + old[at:],
                        old[:at],
                        old * min(count, 400_000 // (1 + len(old))),
                    ]
                )
            case list():
                return pick([[], old * min(count, 1 + 200_000 // len(json.dumps(old))), [old], [*old, None]])
            case dict():
                many = {str(number): 1 for number in range(count)}
                return pick([{}, old | {pick(TEXTS): 1}, old | many, {"anyOf": [old] * 3}])
    nests = ["¤" + "[" * count + "]" * count, "¤" + "{'items':" * count + "{}" + "}" * count]
    return pick(
        [None, True, [], {}, pick(NUMBERS), pick(TEXTS), [pick(NUMBERS)], [[]] * count, [{}] * count, pick(nests)]
    )


def places(value):
    keys = value if isinstance(value, dict) else range(min(4, len(value))) if isinstance(value, list) else ()
    for key in list(keys)[:30]:
        yield value, key
        yield from places(value[key])


def spoilt_json(random, body):
    for _ in range(random.choice([0, 1, 1, 1, 2, 3])):
        holder, key = random.choice(list(places(body)))
        holder[key] = json.loads(json.dumps(odd_value(random, holder[key])))
    spelt = json.dumps(body, ensure_ascii=random.random() < 0.7)
    spelt = re.sub(r'"(?:¤|\\u00a4)([^"]*)"', lambda raw: raw[1].replace("'", '"'), spelt)
    data = spelt.encode(random.choice(["utf-8"] * 40 + ["utf-8-sig", "utf-16"]), "surrogatepass")
    return spoilt_bytes(random, data) if random.random() < 0.05 else data


def spoilt_bytes(random, data):
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, min(len(data), random.choice([64, 200, len(data)])))
        new = random.choice([b"", b"\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\r\n", random.randbytes(1)])
        data[at : random.choice([at, at + len(new), at + len(new), at + len(new), len(data)])] = new
    return bytes(data)


def recording(random):
    pick, file = random.choice, io.BytesIO()
    format, subtype = pick(
        [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("FLAC", "PCM_16"), ("AIFF", "PCM_24"), ("AU", "ULAW")]
    )
    samples = np.sin(np.arange(pick([0, 1, 50, 4000, 9000]) * 2.0)).reshape(-1, pick([1, 2]))
    samples *= pick([0, 1, 1e9, np.nan] if subtype == "FLOAT" else [0, 1, 1])
    soundfile.write(file, samples, pick([8000, 16000, 44100]), subtype, format=format)
    return spoilt_bytes(random, file.getvalue()) if random.random() < 0.4 else file.getvalue()


def upload(random):
    """A form, and its content type."""
    pick = random.choice
    makers = {
        "model": lambda: "tiny",
        "language": lambda: pick(["en", "fr", "French", "xx"]),
        "prompt": lambda: text(random),
        "response_format": lambda: pick(["json", "verbose_json", "text", "srt", "vtt"]),
        "temperature": lambda: pick(["0", "0", "0.0", "nan"]),
        "timestamp_granularities[]": lambda: "segment",
    }
    fields = some(random, makers)
    for name in random.sample([*makers, *TEXTS[:8], "file"], pick([0, 0, 1])):
        fields[name] = str(odd_value(random, fields.get(name, "a")))
    parts = [(f'name="{name}"', value.encode(errors="surrogatepass")) for name, value in fields.items()]
    parts += [(f'name="{pick(["file"] * 20 + ["prompt"])}"; filename="{pick(TEXTS)}"', recording(random))]
    heads = (
        f"--x\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode(errors="surrogatepass") for head, _ in parts
    )
    data = b"".join(head + value + b"\r\n" for head, (_, value) in zip(heads, parts, strict=True)) + b"--x--\r\n"
    charsets = ["utf-16", "utf-7", "idna", "punycode", "hex", "unicode_escape", "undefined", "", "\xff"]
    kind = "multipart/form-data; boundary=" + pick(["x"] * 12 + ["", "x" * 300, *[f"x; charset={pick(charsets)}"] * 3])
    return spoilt_bytes(random, data) if random.random() < 0.1 else data, kind
