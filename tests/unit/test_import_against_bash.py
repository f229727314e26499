"""The reader of launch scripts gives what bash gives, or refuses."""

import os
import random
import subprocess
from pathlib import Path

from onebit.errors import UsageError
from onebit.manage.importers import script

SERVER = '#!/bin/sh\n{ printf "%s\\0" "$(pwd -P)" "$#" "$@"; cat /proc/$$/environ; } >> "$RECORD"\n'
PIECES = (
    *r"""a -m 1 x.gguf é = : , a=b \" \\ \$A '' "" '$A' "'" "\n" "\$A" "\"" a#b !""".split(),
    *"""$A $B ${A} "$A" "$B" "<$A>" ${A:-d} ${U:-$A} "${A:+,$A}" ${U:+x} $HOME""".split(),
    *('"a b"', "' a  b '", "'\t'", "\\ ", '"a \\\n b"', "'a\nb'", "${U:-u  v}", '"${B:-d $A}"'),
    *('"$(dirname "$0")"', '$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)'),
)
ODD_PIECES = (
    *"""* ? [a] {a,b} ~ ~/x ~root $ $$ $1 $# $U $_ $'a' $((1)) `true` $(true) ${#A} ${A%a} ${U:=x} #""".split(),
    *"""${RANDOM:-1} $L ${L[@]} "$*" "$@" "${L[@]}" <&- ( ) ; & | " ' $PWD '*' $!""".split(),
    *("\\\n", "\\", "\xa0", "2>log ", ">log ", " &>>log "),
)
LINES = (
    *(
        "A=W",
        "B=W",
        "A=W B=W",
        "A+=W",
        "export A",
        "export A=W B=W",
        "export B=W",
        "L=(W W)",
        "L+=(\nW # c\n)",
    ),
    *("cd sub", "cd link", "cd ..", "cd ~", "cd sub || exit", "echo W", "# it's W", "", "set -e", "HOME=W"),
)
ODD_LINES = (
    *(
        '[ -n "$1" ] && A=W',
        "true || A=W",
        "unset A",
        "IFS=a",
        "set -a",
        "set -f",
        "export -n A",
        "export W",
        "W",
    ),
    *("if false; then A=W; fi", "(A=W)", "A=(W)", "L=W", "export L", "cd W", "cd -", "exit", "A=W cd sub"),
    *(
        "cat <<E",
        "E",
        "readonly A",
        "export A+=W",
        "A=W | tee",
        "eval A=W",
        "echo ${U:=W}",
        "llama-server W &",
    ),
)
LAUNCHES = ("llama-server", "exec llama-server", "A=W B=W llama-server", 'llama-server "${L[@]}"')
ENDS = ("", "\n", " > log 2>&1", " &\nwait", " | tee log", ' "$@" # c', " \\\n")


def generated(chance):
    def pick(usual, odd):
        return chance.choice(odd if chance.random() < 0.04 else usual)

    def filled(line):
        first, *others = line.split("W")
        words = ("".join(pick(PIECES, ODD_PIECES) for _ in range(chance.randint(1, 3))) for _ in others)
        return first + "".join(word + rest for word, rest in zip(words, others, strict=True))

    lines = ["A= B=; A=W B=W; L=()", *(pick(LINES, ODD_LINES) for _ in range(chance.randint(0, 4)))]
    before = "".join(filled(line) + pick(("\n", "\n", "\n", "; ", " && "), (" & ", " || ")) for line in lines)
    return before + filled(chance.choice(LAUNCHES) + " -m W \\\n  W") + chance.choice(ENDS)


def launched_by_bash(path, env):
    """The folder, the arguments and the changed variables of the one launch. None if there is none."""
    (record := Path(env["RECORD"])).write_bytes(b"")
    subprocess.run(["bash", path], cwd=path.parent, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if not (fields := record.read_text().split("\0")[:-1]):
        return None
    folder, count, *rest = fields
    variables = dict(each.split("=", 1) for each in rest[int(count) :])
    own = ("_", "SHLVL", "PWD", "OLDPWD")
    changed = {name: value for name, value in variables.items() if name not in own and env.get(name) != value}
    return folder, rest[: int(count)], changed


def compare(folder, monkeypatch, seeds):
    """Gives the number of scripts that were read, each of which agreed with bash."""
    for name in ("bin", "work/sub/deep"):
        (folder / name).mkdir(parents=True)
    (folder / "work/link").symlink_to("sub/deep")
    (folder / "bin/llama-server").write_text(SERVER)
    (folder / "bin/llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.defpath}")
    env = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "RECORD": str(folder / "record")}
    path, read = folder / "work/start.sh", 0
    for seed in seeds:
        text = generated(random.Random(seed))
        try:
            (entry,) = script.read(text, path).entries
        except UsageError:
            continue
        path.write_text(text)
        arguments = entry.command[entry.command.index("llama-server") + 1 :]
        assert (os.path.realpath(entry.folder), arguments, entry.env) == launched_by_bash(path, env), text
        read += 1
    return read


def test_a_script_is_read_exactly_as_bash_runs_it_or_is_refused(tmp_path, monkeypatch):
    assert compare(tmp_path, monkeypatch, range(300)) > 100
