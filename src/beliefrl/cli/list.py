from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import run_command


def list_all() -> None:
    """Show the methods, environments and presets, and the extra that each needs."""
    from beliefrl.workflows.catalogue import catalogue

    print_result(catalogue())


def main(arguments: list[str]) -> None:
    run_command(list_all, "list", arguments)
