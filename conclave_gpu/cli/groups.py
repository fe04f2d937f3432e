"""Options that several commands share, declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., Any]


def drop_none_values(**options: Any) -> dict[str, Any]:
    """Return the `options` that are not None, so that omitted options override nothing."""
    return {name: value for name, value in options.items() if value is not None}


def add_option_group(name: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """Add the options of `build` to a command, and pass the result of `build` as its argument `name`."""
    group_parameters = inspect.signature(build).parameters

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**options: Any) -> Any:
            group_options = {key: options.pop(key) for key in group_parameters}
            return command(**{name: build(**group_options)}, **options)

        command_parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != name
        ]
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in (*command_parameters, *group_parameters.values())
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command
