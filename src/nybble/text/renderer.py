"""The program that renders chat templates: a JSON request a line in, a JSON answer a line out.

A template is a stranger's code. Jinja's sandbox keeps it from Python's internals, but one filter call can still take
any amount of time or memory, so it runs in this process, which has limits on both. To start quickly, this file imports
nothing of nybble's.
"""

import faulthandler
import json
import re
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

MEMORY_LIMIT = 1 << 30


class Refusal(Exception):
    """The template rejects the conversation."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: object) -> NoReturn:
    raise Refusal(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **options: Any) -> str:
    sort_keys = options.get("sort_keys", False)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(source: str, marks: tuple[tuple[str, str], ...]) -> Template:
    """Each of `marks` is a pattern and a mark to put before its matches in the template's own strings."""
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols])
    environment.filters.update(tojson=_to_json, from_json=json.loads)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    tree = environment.parse(source)
    for pattern, mark in marks:
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = re.sub(pattern, mark + r"\g<0>", constant.value)
        for literal in tree.find_all(nodes.TemplateData):
            literal.data = re.sub(pattern, mark + r"\g<0>", literal.data)
    return environment.from_string(tree)


def _answer(request: dict[str, Any]) -> dict[str, str]:
    try:
        template = _compile(request["source"], tuple(map(tuple, request["marks"])))
    except Exception as error:
        return {"broken": str(error) or type(error).__name__}
    try:
        text = template.render(request["variables"])
    except Refusal as error:
        return {"failed": f"refuses this conversation: {error}"[:1000]}
    except MemoryError:
        return {"failed": f"needs more than {MEMORY_LIMIT >> 20} MiB of memory"}
    except Exception as error:
        return {"failed": f"fails on this conversation: {error}"[:1000]}
    if len(text) > request["characters"]:
        return {"failed": f"makes {len(text)} characters, over the limit of {request['characters']}"}
    return {"text": text}


def main() -> None:
    if sys.platform == "linux":
        import resource

        inherited = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(resource.RLIMIT_AS, (min([MEMORY_LIMIT, *inherited]),) * 2)
    for line in sys.stdin:
        request = json.loads(line)
        # This watchdog needs no interpreter lock, so it also ends a single long call.
        faulthandler.dump_traceback_later(request["seconds"], exit=True)
        print(json.dumps(_answer(request)), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
