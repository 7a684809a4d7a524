import sys

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import run_command, split_settings


def main(arguments: list[str]) -> None:
    def check_env(env: str, /) -> None:
        """Find mistakes in a task family, and exit with 1 if there is one. Takes --vary and the
        --env.* settings as `train` does.

        Args:
            env: A name from `beliefrl list`, file.py:name, module:name or gym:ID.
        """
        result = beliefrl.check_env(env, config=settings)
        if rate := result.steps_per_second:
            print_result(f"The bare simulator makes {rate:,.0f} steps a second on one core.")
        print_result(result)
        if result.mistakes:
            sys.exit(1)

    arguments, settings = split_settings(check_env, arguments)
    run_command(check_env, "check-env", arguments)
