"""`onebit launcher`: entries in the desktop's menu, and what their clicks run."""

from typing import Annotated

import typer

from onebit.cli import completion, output
from onebit.cli.service import Force, report_cautions, report_removed

app = typer.Typer(help="Add a profile to the desktop's menu.")

Profile = Annotated[
    str, typer.Argument(metavar="PROFILE", help="The profile to serve.", autocompletion=completion.profiles)
]
_CLICKS = "What the entry runs"


@app.command("print")
def print_entry(profile: Profile, as_json: output.JsonFlag = False) -> None:
    """Print the entry, and write nothing."""
    from onebit.manage.service import launcher

    text, _ = launcher.render_entry(profile)
    if as_json:
        output.print_json({"files": {launcher.entry_path(profile).name: text}})
    else:
        output.say(text.removesuffix("\n"))


@app.command()
def install(profile: Profile, force: Force = False, as_json: output.JsonFlag = False) -> None:
    """Write the entry and its icon."""
    from onebit.manage.service import launcher

    written, cautions = launcher.install(profile, force)
    warnings = report_cautions(cautions)
    if as_json:
        output.print_json({"written": written, "warnings": warnings})
        return
    for path in written:
        output.say(f"Wrote {path}")


@app.command()
def uninstall(profile: Profile, force: Force = False, as_json: output.JsonFlag = False) -> None:
    """Remove what onebit wrote. A running server is left running."""
    from onebit.manage.service import launcher

    report_removed(launcher.uninstall(profile, force), as_json)


@app.command("open", rich_help_panel=_CLICKS)
def open_dashboard(profile: Profile) -> None:
    """Start the profile unless it is running, and open its dashboard."""
    from onebit.manage.service import launcher_clicks

    output.say(launcher_clicks.open_dashboard(profile))


@app.command(rich_help_panel=_CLICKS)
def stop(profile: Profile) -> None:
    """Stop the server that serves the profile."""
    from onebit.manage.service import launcher_clicks

    output.say("Stopped." if launcher_clicks.stop(profile) else "It is not running.")


@app.command(rich_help_panel=_CLICKS)
def logs(profile: Profile) -> None:
    """Open the profile's log."""
    from onebit.manage.service import launcher_clicks

    output.say(launcher_clicks.show_log(profile))
