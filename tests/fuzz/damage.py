"""Ways to damage bytes, JSON, safetensors and GGUF files, so that most of each stays valid."""

import json
import struct
from functools import cache

import gguf
import numpy as np

NUMBERS = [0, 1, -1, 2, 3, 7, 64, 65, 255, 65536, 10**6, 2**24, 2**31 - 1, 2**31, -(2**31)]
NUMBERS += [2**32, 2**47, 2**63, 2**64, 10**400]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.5, 1e-45, 1e30, 1e39, 1e308, float("inf"), -float("inf"), float("nan")]
TEXTS = ["", " ", "x", "1", "..", "../x", "/", "a.b", "\0", "\ud800", "é\n", "{*}", "(", "(.*)*(.*)*x", "a" * 5000]
DEEP = "<deep>"  # `dumped` makes it a nest that is too deep to build as a value
DTYPES = ["F32", "F16", "BF16", "I32", "U32", "I64", "F64", "U8", "I8", "I16", "BOOL", "F8_E4M3", "C64", "F4"]
Kind = gguf.GGUFValueType


def damaged_bytes(random, data, within=None):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 5])):
        at = random.randrange(max(1, min(within or len(data), len(data))))
        patch = random.choice([random.randbytes(1), bytes([random.randrange(42)]), b"0", b"9", b"\xff" * 8, bytes(8)])
        data[at : at + random.choices([len(patch), 0, 9, len(data)], [20, 1, 1, 1])[0]] = patch
    return bytes(data)


def another(random, value):
    """Something in place of `value`, often of its own type."""
    if random.random() < 0.55:
        if isinstance(value, bool):
            return not value
        if isinstance(value, int):
            return random.choice([value + 1, value - 1, value * 2, value // 2, -value, random.choice(NUMBERS)])
        if isinstance(value, float):
            return random.choice(FLOATS)
        if isinstance(value, str):
            return random.choice([value[1:], value[:-1], value * 2, value.upper(), value + random.choice(TEXTS)])
        if isinstance(value, list):
            return random.choice([value[1:], value[:-1], value[:1], value * 2, value[::-1]])
    odd = [None, True, False, [], {}, [value], {"a": value}, [[]], [None], DEEP]
    return random.choice(random.choice([NUMBERS, FLOATS, TEXTS, odd, odd]))


def damaged_value(random, value, extra=None):
    """A copy with one part changed, dropped, renamed or added. `extra` has entries that may be added at the top."""
    if extra and isinstance(value, dict) and random.random() < 0.3:
        key = random.choice(sorted(extra))
        return value | {key: extra[key] if random.random() < 0.4 else damaged_value(random, extra[key])}
    if not isinstance(value, dict | list) or not value or random.random() < 0.06:
        return another(random, value)
    copy = value.copy()
    keys = list(copy) if isinstance(copy, dict) else range(len(copy))
    key, roll = random.choice(keys), random.random()
    if roll < 0.1:
        del copy[key]
    elif roll < 0.16:
        copy[key] = copy[random.choice(keys)]
    elif roll < 0.2 and isinstance(copy, dict):
        copy[str(another(random, key))] = copy.pop(key) if random.random() < 0.5 else copy[key]
    else:
        copy[key] = damaged_value(random, copy[key])
    return copy


def damaged_json(random, value, extra=None):
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        value = damaged_value(random, value, extra)
    return value


def dumped(random, value):
    depth = random.choice([70, 400, 950, 1400, 100_000])
    return json.dumps(value).replace(json.dumps(DEEP), "[" * depth + "]" * depth)


def damage_text_file(random, path, extra=None):
    data = path.read_bytes()
    if random.random() < 0.1:
        path.write_bytes(damaged_bytes(random, data))
    elif path.suffix == ".json":
        path.write_text(dumped(random, damaged_json(random, json.loads(data), extra)))
    else:
        lines = damaged_json(random, data.decode().split("\n"))
        path.write_text("\n".join(map(str, lines)) if isinstance(lines, list) else str(lines), errors="replace")


def damaged_array(random, array):
    """Other values in a few places, another shape or another type."""
    roll = random.random()
    if roll < 0.5 and array.size:
        array = array.copy()
        values = FLOATS if array.dtype.kind == "f" else [n for n in NUMBERS if abs(n) <= 2**31]
        with np.errstate(all="ignore"):
            for _ in range(random.choice([1, 3, 50])):
                array.reshape(-1)[random.randrange(array.size)] = np.array(random.choice(values)).astype(array.dtype)
        return array
    if roll < 0.85:
        rows = np.atleast_1d(array)
        shapes = [(), (0,), (array.size,), (1, *array.shape), (*array.shape, 1), array.shape[::-1]]
        shapes += [(count, *rows.shape[1:]) for count in (0, 1, len(rows) // 2, len(rows) + 1, 2 * len(rows), 700)]
        return np.resize(array, random.choice(shapes))
    with np.errstate(all="ignore"):
        return array.astype(random.choice(["f2", "f4", "f8", "i1", "i4", "i8", "u4", "?", "c8"]))


def damaged_tensors(random, tensors):
    if not tensors:
        return tensors
    tensors, names = dict(tensors), sorted(tensors)
    name, roll = random.choice(names), random.random()
    if roll < 0.1:
        del tensors[name]
    elif roll < 0.2:
        renamed = str(another(random, name)).encode(errors="replace").decode()
        tensors[renamed] = tensors.pop(name) if random.random() < 0.5 else tensors[name]
    elif roll < 0.3:
        tensors[name] = tensors[random.choice(names)]
    else:
        tensors[name] = damaged_array(random, tensors[name])
    return tensors


def damage_safetensors(random, path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header, roll = json.loads(data[8:end]), random.random()
    if roll < 0.2:
        path.write_bytes(damaged_bytes(random, data, random.choice([end, end, None])))
        return
    name = random.choice(sorted(header.keys() - {"__metadata__"}))
    if roll < 0.4:
        header[name]["dtype"] = random.choice(DTYPES)
    elif roll < 0.55:
        shape = header[name]["shape"]
        header[name]["shape"] = random.choice([shape[::-1], [1, *shape], [*shape, 1], [int(np.prod(shape))]])
    elif roll < 0.65:
        header[str(another(random, name))] = header.pop(name)
    else:
        header = damaged_json(random, header)
    text = dumped(random, header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@cache
def gguf_contents(path):
    """The keys, each tensor's record (name, sizes, type, offset), and the tensors' bytes."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    start = int(reader.data_offset)
    records = [[x.name, x.shape.tolist(), int(x.tensor_type), int(x.data_offset) - start] for x in reader.tensors]
    return keys, records, path.read_bytes()[start:]


def _packed(value):
    """A value's GGUF type and bytes. An array takes the type of its last item, and leaves out those of others."""
    if isinstance(value, bool):
        return Kind.BOOL, struct.pack("<?", value)
    if isinstance(value, int):
        return Kind.INT64, struct.pack("<Q", value % 2**64)
    if isinstance(value, float):
        return Kind.FLOAT64, struct.pack("<d", value)
    if isinstance(value, list):
        items = [_packed(item) for item in value]
        kind = items[-1][0] if items else Kind.INT32
        kept = [data for own, data in items if own == kind]
        return Kind.ARRAY, struct.pack("<IQ", kind, len(kept)) + b"".join(kept)
    text = str(value).encode(errors="surrogatepass")
    return Kind.STRING, struct.pack("<Q", len(text)) + text


def damaged_gguf(random, path, prefix=""):
    """With a prefix, only the keys that have it are changed."""
    (keys, records, data), roll = gguf_contents(path), random.random()
    if prefix or roll < 0.6:
        chosen = {key: value for key, value in keys.items() if key.startswith(prefix)}
        keys = {key: value for key, value in keys.items() if key not in chosen}
        changed = damaged_json(random, chosen, _optional_keys(keys | chosen, prefix))
        keys |= changed if isinstance(changed, dict) else {}
    elif roll < 0.85:
        records = [list(record) for record in records]
        record = random.choice(records)
        name, sizes, kind, offset = record
        field = random.randrange(4)
        record[field] = random.choice(
            [
                [str(another(random, name)), random.choice(records)[0], name.replace(".0.", f".{'9' * 5000}.")],
                [
                    sizes[::-1],
                    [*sizes, 1],
                    [1, *sizes],
                    [int(np.prod(sizes))],
                    [],
                    [random.choice(NUMBERS), random.choice([0, *sizes])],
                ],
                [random.randrange(42), {0: 26, 30: 1, 1: 25}.get(kind, 0)],
                [offset + 32, offset - 32, random.choice(NUMBERS)],
            ][field]
        )
    header = b"GGUF" + struct.pack("<IQQ", 3, len(records), len(keys))
    for key, value in keys.items():
        kind, packed = _packed(value)
        header += _packed(key)[1] + struct.pack("<I", kind) + packed
    for name, sizes, kind, offset in records:
        header += _packed(name)[1] + struct.pack("<I", len(sizes)) + b"".join(_packed(size)[1] for size in sizes)
        header += struct.pack("<IQ", kind, offset % 2**64)
    whole = header + bytes(-len(header) % 32) + data
    return damaged_bytes(random, whole, random.choice([len(header), None])) if roll >= 0.85 and not prefix else whole


def _optional_keys(keys, prefix):
    own = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.scaling.original_context_length": 16}
    own |= {"nextn_predict_layers": 1, "expert_count": 2, "attention.sliding_window": 4}
    own |= {"attention.head_count_kv": [2, 2], "rope.scaling.yarn_log_multiplier": 0.1}
    extra = {f"{keys.get('general.architecture')}.{key}": value for key, value in own.items()}
    extra |= {"general.alignment": 32, "split.count": 1, "split.tensors.count": 3, "general.architecture": "mamba2"}
    text = {"eot_token_id": 2, "unknown_token_id": 1, "add_bos_token": True, "add_space_prefix": False, "pre": "qwen2"}
    extra |= {f"tokenizer.ggml.{key}": value for key, value in text.items()}
    extra["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}"
    return {key: value for key, value in extra.items() if key.startswith(prefix)}
