"""`onebit chat`: talk to the running server."""

import math
import select
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output
from onebit.cli.options import PortOption, ProfileOption
from onebit.errors import OnebitError, UsageError
from onebit.host import instances

if TYPE_CHECKING:
    from onebit.cli.chat_session import Answer, ChatSession

_HELP = (
    "/clear forgets the conversation, and /exit or Ctrl-D leaves.\n"
    "Ctrl-C stops an answer, and \\ at the end of a line continues it."
)


def _utf8(raw: str | bytes, what: str) -> str:
    try:
        return (raw.encode() if isinstance(raw, str) else raw).decode("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{what} is not UTF-8 text.", "Convert it, for instance with iconv.") from None


def _figures(answer: "Answer") -> str:
    parts = [
        answer.completion_tokens is not None and f"{answer.completion_tokens} tokens",
        answer.tokens_per_second is not None and f"{answer.tokens_per_second:.1f} tok/s",
        answer.ttft_seconds is not None and f"first token after {answer.ttft_seconds:.2f} s",
        answer.finish_reason == "length" and "cut off at the token limit",
    ]
    return ", ".join(part for part in parts if part)


def _turn(conversation: "ChatSession", prompt: str) -> None:
    from onebit.cli import chat_view

    console = output.console()
    as_markdown = sys.stdout.isatty() and not console.is_dumb_terminal
    with chat_view.markdown(console) if as_markdown else chat_view.plain() as listener:
        answer = conversation.ask(prompt, listener)
    output.note(_figures(answer), "dim")


def _read_prompt() -> str:
    lines = [input("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], input(". ")]
    # The lines of a paste arrive together, and are one message.
    while select.select([sys.stdin], [], [], 0.02)[0]:
        lines.append(input(". "))
    return _utf8("\n".join(lines), "What you typed").strip()


def _converse(conversation: "ChatSession") -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  Importing it gives input() editing and recall.
    output.note(f"Chatting with {conversation.model}.\n{_HELP}", "dim")
    while True:
        try:
            prompt = _read_prompt()
            if prompt in ("/exit", "/quit"):
                return
            if prompt == "/clear":
                conversation.history.clear()
                output.note("The conversation is forgotten.", "dim")
            elif prompt == "/help":
                output.note(_HELP, "dim")
            elif prompt:
                _turn(conversation, prompt)
                output.note("")
        except EOFError:
            output.note("")
            return
        except KeyboardInterrupt:
            output.note("")
        except OnebitError as error:
            output.note(f"error: {error.message}", "bold red")
            may_be_full = isinstance(error, UsageError) and conversation.history
            output.note(error.hint + (" /clear starts a new conversation." if may_be_full else ""))


def read_question(words: Sequence[str], required: bool = False) -> str:
    """The prompt that was typed, then any piped text. Empty where a conversation is to follow."""
    interactive = output.is_interactive()
    piped = "" if interactive or sys.stdin is None else _utf8(sys.stdin.buffer.read(), "The piped input")
    asked = "\n\n".join(part for part in (_utf8(" ".join(words), "The prompt"), piped) if part.strip())
    if not asked and (required or words or not interactive):
        raise UsageError("There is no prompt.", "Give one as the last argument, or pipe one in.")
    return asked


def talk(
    instance: instances.Instance,
    model: str,
    question: str,
    system: str | None = None,
    sampling: Mapping[str, float] | None = None,
    as_json: bool = False,
) -> None:
    """Answers the question, or with none converses."""
    from onebit.cli.chat_session import ChatSession

    with instance.client() as client:
        conversation = ChatSession(client, model, system and _utf8(system, "--system"), sampling or {})
        if as_json:
            output.print_json(asdict(conversation.ask(question, lambda *_: None)))
        elif question:
            _turn(conversation, question)
        else:
            _converse(conversation)


def chat(
    prompt: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="Ask once and leave. Piped text is added after it."),
    ] = None,
    port: PortOption = None,
    profile: ProfileOption = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="NAME", help="Which of several served models.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, metavar="T", help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="The longest answer.")] = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Chat with the running server, or ask it one thing."""
    from onebit.cli.served_models import pick_chat_model

    if temperature is not None and not math.isfinite(temperature):
        raise UsageError(f"--temperature cannot be {temperature}.", "Give a number such as 0.7.")
    instance = instances.find(port, profile)
    name = pick_chat_model(instance.status(), model, profile)
    given = {"temperature": temperature, "max_tokens": max_tokens}
    sampling = {key: value for key, value in given.items() if value is not None}
    talk(instance, name, read_question(prompt or (), required=as_json), system, sampling, as_json)
