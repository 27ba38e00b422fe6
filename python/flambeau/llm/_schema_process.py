"""A subprocess for the work on a JSON schema, which could use unbounded time, memory or stack.

It reads a task of _grammar.py and writes the grammar, or reads {"pairs": [[schema, text], ...]} and
checks each text. Its argument is the CPU time that it may take, in seconds. It imports nothing of
Flambeau, so that it starts quickly.
"""

from __future__ import annotations

import json
import re
import resource
import signal
import sys
import threading
from typing import Any

MOST_SECONDS, MOST_BYTES = 5, 768 << 20
_STACK_BYTES = 2 << 20  # A quarter of a usual stack, so what passes here is safe in the parent.

_LARGEST_EXACT = 2**53  # llguidance holds a number as a float64.
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_MAPS_OF_SCHEMAS = "properties", "patternProperties", "$defs", "definitions", "dependentSchemas"
_REFERENCE = '"$ref": "#'
_DATA = "const", "enum", "default", "examples"
IRREGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # A look-around, a back-reference or a boundary.
_STYLE: Any = {
    "whitespace_flexible": False,  # Free white space would let a model write nothing else.
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
    "coerce_one_of": True,
}


def _start_clock() -> None:
    """Call it after the imports, which should not count. The timer's signal ends the process."""
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))


def _grammar_for(
    schemas: dict[str, Any], rules: list[str], parts: list[Any], is_exact: bool
) -> dict[str, Any]:
    """A part has the name of one of the schemas, that schema or a piece of it, and which it is."""
    from llguidance import LLMatcher

    _start_clock()
    loose: list[str] = [] if is_exact else ["the rules"]
    for i, (name, part, is_piece) in enumerate(parts):
        text = json.dumps(_relaxed(part, loose) | {"x-guidance": _STYLE})
        if is_piece and _REFERENCE in text:  # Its references are to the whole schema.
            whole = {"$defs": {"whole": _relaxed(schemas[name], loose)}}
            text = json.dumps(json.loads(text) | whole).replace(
                _REFERENCE, _REFERENCE + "/$defs/whole"
            )
        rules.append(f"json{i}: %json {text}")
    grammar = LLMatcher.grammar_from_lark("\n".join(rules))
    has_failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if has_failed:
        return {"error": messages[0]}
    loose += [text for text in messages if not text.startswith("Unknown format")]  # Only a note.
    return {"grammar": grammar, "is_exact": not loose}


def _relaxed(schema: Any, loose: list[str]) -> Any:
    """Drops the keywords that llguidance refuses. Adds to `loose` those it may not enforce."""
    if isinstance(schema, list):
        return [_relaxed(each, loose) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if (key == "pattern" and IRREGULAR.search(str(value))) or (
            key in _BOUNDS and _has_long_integer(value)
        ):
            loose.append(key)
        elif key in ("const", "enum") and _has_long_integer(value):
            raise ValueError(f"its {key} has an integer beyond 2**53")
        elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: _relaxed(each, loose) for name, each in value.items()}
        elif key != "x-guidance":
            kept[key] = value if key in _DATA else _relaxed(value, loose)
        if key.startswith("exclusive") and schema.get("type") != "integer":
            loose.append(key)  # llguidance may allow the bound itself.
    return kept


def _has_long_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_long_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST_EXACT


def _verdict_on(pairs: list[tuple[Any, str]]) -> dict[str, Any]:
    import jsonschema
    import referencing

    _start_clock()
    for schema, text in pairs:
        kind = jsonschema.validators.validator_for(schema)
        validator = kind(schema, registry=referencing.Registry())  # So it fetches no remote $ref.
        if error := jsonschema.exceptions.best_match(validator.iter_errors(json.loads(text))):
            return {"error": f"{error.validator} at {error.json_path}: {error.message}"}
    return {}


def _answer() -> None:
    try:
        task = json.load(sys.stdin)
        answer = _verdict_on(**task) if "pairs" in task else _grammar_for(**task)
    except Exception as error:  # The two libraries' errors have no common base.
        answer = {"error": str(error) or type(error).__name__}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer).start()
