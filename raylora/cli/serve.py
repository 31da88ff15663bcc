"""Serve a base model and its adapters through OpenAI's API.

It takes vLLM's flags in vLLM's spelling. One that raylora lacks is passed over if results cannot
tell, and refused by name otherwise. A request's `model` is the served name, a name from
--lora-modules, or a folder under --adapters.
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from raylora.cli.engine_flags import add_engine_flags, engine_arguments
from raylora.cli.input_options import json_object, with_chat_template
from raylora.cli.suggestions import SuggestingParser
from raylora.cli.terminal import printable
from raylora.errors import ConfigError
from raylora.extras import require_extra
from raylora.server.settings import BODY_BYTES, TEXT_BYTES, ServerSettings
from raylora.values import as_options, as_settings, as_text

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
_MODULE_KEYS = ("name", "path", "base_model_name")


def add_arguments(parser: SuggestingParser) -> None:
    parser.takes_underscores = True
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a Hub id, folder or URI")
    parser.add_argument("--model", help="the same as MODEL")
    parser.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="of the base; default: MODEL"
    )
    parser.add_argument("--adapters", metavar="ROOT", help="serve every adapter under it")
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=PATH",
        help='or {"name": ..., "path": ..., "base_model_name": ...}',
    )
    parser.add_argument(
        "--allow-runtime-lora-updating",
        action="store_true",
        help="add the routes that load and unload adapters under ROOT",
    )

    group = parser.add_argument_group("HTTP")
    group.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    group.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    group.add_argument("--api-key", nargs="+", metavar="KEY", help="default: $VLLM_API_KEY")
    text = f"past it, a 413; default: {TEXT_BYTES:,}, or with data: URLs {BODY_BYTES:,}"
    group.add_argument("--max-body-bytes", type=int, metavar="N", help=text)
    for name in ("max_pending_requests", "max_pending_bytes"):
        text = f"past it, a 429; default: {getattr(ServerSettings, name):,}"
        group.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=text)
    group.add_argument(
        "--shutdown-timeout",
        type=int,
        metavar="SECONDS",
        help="how long SIGTERM waits for running requests; default: until they end",
    )
    group.add_argument("--ssl-certfile", metavar="FILE")
    group.add_argument("--ssl-keyfile", metavar="FILE")
    group.add_argument("--uvicorn-log-level", choices=_LOG_LEVELS, default="info")
    group.add_argument("--disable-uvicorn-access-log", action="store_true")

    group = parser.add_argument_group("requests")
    group.add_argument("--chat-template", metavar="FILE", help="for the base and every adapter")
    group.add_argument("--default-chat-template-kwargs", metavar="JSON")
    group.add_argument("--trust-request-chat-template", action="store_true")
    group.add_argument("--override-generation-config", metavar="JSON", help="sampling defaults")
    group.add_argument(
        "--reasoning-parser", metavar="NAME", help="with any name, content lacks the reasoning"
    )
    # Tool calls are always read, in the format that the chat template shows.
    group.add_argument("--enable-auto-tool-choice", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--tool-call-parser", help=argparse.SUPPRESS)
    add_engine_flags(parser, without=("override_generation_config", "served_model_name"))


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require_extra("serve", module, "raylora serve")
    from raylora.server.process import serve

    def announce(url: str) -> None:
        print(printable(f"raylora is serving {settings.base_names[0]} at {url}"), file=sys.stderr)

    serve(
        *(settings, args.host, args.port, announce),
        timeout_graceful_shutdown=args.shutdown_timeout,
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
        log_level=args.uvicorn_log_level,
        access_log=not args.disable_uvicorn_access_log,
    )
    return 0


def read_settings(args: argparse.Namespace) -> ServerSettings:
    models = {args.model_tag, args.model} - {None}
    if len(models) != 1:
        raise ConfigError("name one model: as the first argument, or with --model")
    sampling = json_object("--override-generation-config", args.override_generation_config)
    if "max_new_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_new_tokens")
    variables = json_object("--default-chat-template-kwargs", args.default_chat_template_kwargs)
    # Both variables are vLLM's.
    may_update = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true")
    return ServerSettings(
        model=models.pop(),
        served_model_name=args.served_model_name,
        adapters=args.adapters,
        lora_modules=_lora_modules(args.lora_modules),
        engine_kwargs=engine_arguments(args),
        sampling_params=sampling,
        chat_template_kwargs=with_chat_template(args, variables),
        reasoning_parser=args.reasoning_parser,
        api_key=args.api_key or os.environ.get("VLLM_API_KEY") or (),
        allow_runtime_lora_updating=args.allow_runtime_lora_updating or may_update,
        trust_request_chat_template=args.trust_request_chat_template,
        max_body_bytes=args.max_body_bytes,
        max_pending_requests=args.max_pending_requests,
        max_pending_bytes=args.max_pending_bytes,
    )


def _lora_modules(given: list[str]) -> dict[str, str]:
    modules: dict[str, Any] = {}
    for entry in given:
        if entry.lstrip().startswith("{"):
            with as_settings():
                fields = as_options("--lora-modules", entry, _MODULE_KEYS)
                name, path = (
                    as_text(f"--lora-modules {k}", fields.get(k)) for k in ("name", "path")
                )
        else:
            name, _, path = entry.partition("=")
        if not name or not path:
            raise ConfigError(f"--lora-modules takes NAME=PATH or a JSON object, not {entry!r}")
        if modules.setdefault(name, path) != path:
            raise ConfigError(f"--lora-modules has the name {name!r} twice")
    return modules
