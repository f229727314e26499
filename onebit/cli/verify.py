"""`onebit verify`."""

from collections import Counter

import typer

from onebit.cli import output, proving
from onebit.cli.options import Given, with_settings
from onebit.cli.output import JsonFlag


@with_settings("model")
def verify(
    given: Given,
    url: proving.UrlOption = None,
    api_key_file: proving.KeyFileOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a setup answers correctly: slots, long prompts, the cache, tools, drafts and the GPU."""
    from onebit.verify.private_server import at_url
    from onebit.verify.results import judged_answers, passed
    from onebit.verify.suite import verify_running, verify_setup

    proving.refuse_stray_key(url, api_key_file)
    if url is None:
        checks = verify_setup(given.stack(), proving.progress)
    else:
        with at_url(url, api_key_file, given.layer, given.profiles) as target:
            checks = verify_running(target, proving.progress)
    found = [check.to_json() for check in checks]
    if as_json:
        output.print_json({"passed": passed(checks), "checks": found})
    else:
        proving.show_checks(found)
        counts = Counter[str](check.result for check in checks if check.applies)
        words = {"fail": "failed", "pass": "passed", "warn": "warned", "skip": "could not be judged"}
        output.say(
            "\n" + ", ".join(f"{counts[key]} {word}" for key, word in words.items() if counts[key]) + "."
        )
    if not judged_answers(checks):
        output.note("No answer could be judged, so this setup has not passed.")
    if not passed(checks):
        raise typer.Exit(1)
