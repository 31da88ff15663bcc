"""The flags that `run`, `sweep` and `verify` share: the weights, and how to read the input."""

import argparse
from typing import Any

from raylora.errors import ConfigError
from raylora.jobs.inputs.options import FORMATS, NAMEABLE_COLUMNS, ReadOptions
from raylora.requests import template_text
from raylora.values import as_choice, as_dict, as_settings


def add_model_arguments(parser: argparse.ArgumentParser, rows_name_them: bool = True) -> None:
    parser.add_argument("--model", required=True, help="the base model: a Hub id, folder or URI")
    if rows_name_them:
        parser.add_argument("--adapters", metavar="ROOT", help="holds one folder for each adapter")
        parser.add_argument("--default-adapter", metavar="NAME", help="for rows that name none")
        parser.add_argument("--model-column", metavar="COLUMN", help="names each row's adapter")
    else:
        parser.set_defaults(default_adapter=None, model_column=None)
        return
    parser.add_argument(
        "--lora-module",
        action="append",
        default=[],
        metavar="NAME=LOCATION",
        help="one adapter, by path, URI or Hub id; repeatable",
    )


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the input")
    group.add_argument("--format", choices=FORMATS, help="default: from the file's extension")
    group.add_argument("--encoding", help="default: UTF-8, UTF-16 or Windows-1252, as found")
    group.add_argument("--delimiter", metavar="CHARACTER", help="CSV; default: from the header")
    group.add_argument("--no-quoting", action="store_true", help='CSV: treat " as plain text')
    group.add_argument("--sheet", metavar="NAME", help="Excel; default: the one that has prompts")
    group.add_argument("--prompt-column", metavar="COLUMN", help="default: prompt")
    group.add_argument(
        "--prompt-template",
        metavar="TEXT",
        help='a prompt of several columns, "{Subject}: {Body}"; or one question for each picture',
    )
    group.add_argument("--image-column", metavar="COLUMN", help="default: images or image")
    group.add_argument("--chat", action="store_true", help="a text prompt is the user's turn")
    group.add_argument("--chat-template", metavar="FILE", help="in place of each row's own")
    group.add_argument("--system", metavar="TEXT", help="the system's turn; implies --chat")
    group.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="NAME=COLUMN",
        help=f"read one of {', '.join(NAMEABLE_COLUMNS)}, or a sweep's answer "
        "or label, from another column; repeatable",
    )
    group.add_argument(
        "--param-column",
        action="append",
        default=[],
        metavar="PARAM[=COLUMN]",
        help="take a sampling or pooling parameter, such as max_tokens, from a column; repeatable",
    )


def read_options(args: argparse.Namespace) -> ReadOptions:
    from raylora.jobs.inputs.stage_rows import PARAM_HOMES

    columns = named_values("--column", args.column)
    flagged = {
        "prompt": args.prompt_column,
        "model": args.model_column,
        "images": args.image_column,
    }
    for name, column in flagged.items():
        if column is not None:
            columns[name] = column
    pairs = [entry if "=" in entry else f"{entry}={entry}" for entry in args.param_column]
    param_columns = named_values("--param-column", pairs)
    with as_settings():
        for param in param_columns:
            as_choice("parameter", param, PARAM_HOMES)
    return ReadOptions(
        format=args.format,
        encoding=args.encoding,
        delimiter="\t" if args.delimiter in ("\\t", "tab") else args.delimiter,
        quoting=not args.no_quoting,
        columns=columns,
        param_columns=param_columns,
        sheet=args.sheet,
        prompt_template=args.prompt_template and args.prompt_template.replace("\\n", "\n"),
        default_adapter=args.default_adapter,
    )


def named_values(flag: str, entries: list[str]) -> dict[str, str]:
    """The values of a repeatable NAME=VALUE flag."""
    values: dict[str, str] = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        if not name or not value:
            raise ConfigError(f"{flag} takes NAME=VALUE, not {entry!r}")
        if values.setdefault(name, value) != value:
            raise ConfigError(f"{flag} gives {name!r} two values")
    return values


def with_chat_template(args: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    """`options` are those of --chat-template-kwargs."""
    if args.chat_template is None:
        return options
    if "chat_template" in options:
        raise ConfigError("--chat-template and --chat-template-kwargs both give a chat template")
    return options | {"chat_template": template_text(args.chat_template)}


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    with as_settings():
        return as_dict(flag, text)
