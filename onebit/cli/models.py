"""`onebit models`."""

from onebit.cli import output
from onebit.cli.output import JsonFlag
from onebit.config.values import show_bytes


def models(as_json: JsonFlag = False) -> None:
    """List the models on this machine, and whether each fits with one slot of 4096 tokens."""
    from onebit.app.catalogue import catalogue

    found = catalogue()
    if as_json:
        output.print_json({"models": found})
    elif not found:
        output.say(
            "There are no models yet. Run `onebit pull OWNER/REPO`, or `onebit config set model_dirs DIR`."
        )
    else:
        fits = {True: "yes", False: "no", None: ""}
        output.table(
            ("Name", "Size", "Quant", "Architecture", "Fits", "Use"),
            (
                (
                    each["name"],
                    each["size_bytes"] and show_bytes(each["size_bytes"]),
                    each["quant"],
                    each["architecture"],
                    fits[each["fits"]],
                    each["role"] or f"unusable: {each['problem']}",
                )
                for each in found
            ),
        )
