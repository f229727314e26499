"""An upgrade: its steps in order, and putting the old setup back when one fails."""

import os
import signal
from collections.abc import Callable, Iterator
from functools import partial

from onebit.bench.qualify.pause import Confirm, on_ending_signals
from onebit.builds import builder, store
from onebit.builds.steps import Watcher
from onebit.errors import OnebitError, error_for_exit, from_os_error
from onebit.host import instances
from onebit.manage.service import owned, systemd
from onebit.manage.upgrade import engines, outdated, servers

Step = tuple[str, Callable[[], object]]


class Upgrade:
    """Making one changes nothing. `force` also rewrites files that the user has edited."""

    def __init__(self, force: bool, confirm: Confirm, watcher: Watcher) -> None:
        self._confirm, self._watcher = confirm, watcher
        old = outdated.find()
        self.left: list[str] = []
        """What it cannot do, each with what the user can."""
        self._replacements = [each for one in old.engines for each in engines.replacements_for(one, watcher)]
        self._files = [each for each in old.files if self._may_rewrite(each, force)]
        self._restarts: list[servers.Server] = []
        self._reloads: list[instances.Instance] = []
        for instance in instances.running():
            if not instance.trial:
                self._sort_server(instance, instance in old.servers)
        self._undo_changes: list[Callable[[], object]] = []
        self._undo_starts: dict[str, Callable[[], object]] = {}
        self.steps = [*self._engine_steps(), *self._file_steps(), *self._server_steps()]

    def _may_rewrite(self, file: outdated.OldFile, force: bool) -> bool:
        if not os.access(file.path.parent, os.W_OK):
            system = file.manager and file.manager.system
            fix = servers.needs_root() if system else "Check the permissions of its folder."
        elif file.edited and not force:
            fix = "You have edited it. `onebit upgrade --force` rewrites it all the same."
        else:
            return True
        self.left.append(f"{file.path} is not rewritten. {fix}")
        return False

    def _uses_old_engine(self, instance: instances.Instance) -> bool:
        old = {str(each.old.binary) for each in self._replacements}
        return bool(old) and any(
            each["plan"]["engine"]["path"] in old for each in instance.status()["models"]
        )

    def _sort_server(self, instance: instances.Instance, is_old: bool) -> None:
        """A reload is enough for a new engine, and keeps the port open."""
        server = servers.inspect(instance)
        if isinstance(server, str):
            if is_old:
                self.left.append(f"The server on port {instance.port} is not restarted. {server}")
        elif is_old or (server.unit and self._is_rewritten(*server.unit)):
            self._restarts.append(server)
            if server.process.get("user"):
                self._watcher.warn(
                    f"The engines on port {instance.port} are its own user's: upgrade as that user too."
                )
            return
        if not is_old and self._uses_old_engine(instance):
            self._reloads.append(instance)

    def _is_rewritten(self, manager: systemd.Manager, name: str) -> bool:
        return any(each.path == manager.folder / name for each in self._files)

    def _engine_steps(self) -> Iterator[Step]:
        for each in self._replacements:
            for tool in each.recipe.missing:
                self._watcher.warn(f"The build needs {tool.name}: {tool.fix}")
            yield (
                f"Build {each.name} beside {each.old.name}",
                partial(builder.build, each.recipe, self._watcher),
            )
        if setups := engines.setups_to_verify(self._replacements, self._watcher):
            names = ", ".join(plan.profile or plan.name for plan, _ in setups)
            yield f"Verify {names}", partial(engines.verify, setups, self._confirm, self._watcher)
        elif self._replacements:
            self._watcher.warn("No profile or running server uses the old engine, so nothing is verified.")
        if by_device := {device: each.name for each in self._replacements for device in each.devices}:
            words = ", ".join(f"{device} to {name}" for device, name in by_device.items())
            yield f"Switch {words}", partial(self._switch, by_device)

    def _switch(self, by_device: dict[str, str]) -> None:
        store.use_engines(by_device)
        self._undo_changes.append(store.rollback)

    def _file_steps(self) -> Iterator[Step]:
        for manager, unit in outdated.installed_units():
            if unit.account and self._is_rewritten(manager, f"{unit.name}.service"):
                yield (
                    f"Check that {unit.account.user} can run this onebit",
                    partial(systemd.check_can_run, unit),
                )
        for each in self._files:
            yield f"Rewrite {each.path}", partial(self._rewrite, each)

    def _rewrite(self, file: outdated.OldFile) -> None:
        def write(text: str) -> None:
            owned.write(file.path, text)
            if file.manager:
                file.manager.run("daemon-reload")

        if file.path.read_text() != file.stored:
            raise OnebitError(f"{file.path} has been changed meanwhile.", "Run `onebit upgrade` again.")
        self._undo_changes.append(partial(write, file.stored))
        write(file.text)

    def _server_steps(self) -> Iterator[Step]:
        for server in self._restarts:
            yield f"Check the settings of the server on port {server.instance.port}", server.rehearse
        for instance in self._reloads:
            reload = partial(instance.post, "/onebit/reload")
            yield self._starting(f"Reload the server on port {instance.port}", reload, instance)
        for manager, unit in outdated.installed_units():
            name, allowed = f"{unit.name}.service", not manager.system or os.geteuid() == 0
            changed = self._replacements or self._is_rewritten(manager, name)
            # A worker leaves no record, so systemd is asked whether it runs.
            if unit.command[4:5] == ["worker"] and changed and allowed and manager.is_active(name):
                yield self._starting(f"Restart {name}", partial(manager.run, "restart", name))
        for server in self._restarts:
            what = server.unit[1] if server.unit else f"the server on port {server.instance.port}"
            yield self._starting(f"Restart {what}", server.restart, server.instance)

    def _starting(self, text: str, start: Callable[[], object], of: instances.Instance | None = None) -> Step:
        """Once the engines and files are back, the same step undoes it."""

        def step() -> None:
            if of is None or of.alive:  # It may have been stopped during the build.
                self._undo_starts[text] = start
                start()

        return text, step

    def _put_back(self) -> str:
        """Says what stands afterwards."""
        failures = []
        changes = [("Undo a change", undo) for undo in reversed(self._undo_changes)]
        with on_ending_signals(signal.SIG_IGN):
            for text, undo in (*changes, *self._undo_starts.items()):
                try:
                    undo()
                except (OnebitError, OSError) as error:
                    failures.append(f"{text}: {error}")
        if failures:
            return " ".join(["The old setup could not all be put back.", *failures])
        if self._undo_starts:
            return "Engines, units and launchers are as they were. What was restarted serves again, on this onebit."
        return "Engines, units and launchers are as they were, and no server was restarted."

    def run(self) -> None:
        for text, step in self.steps:
            try:
                self._watcher.step(text)
                step()
            except (OnebitError, OSError) as caught:
                error = caught if isinstance(caught, OnebitError) else from_os_error(caught)
                message = f"{error.message}\nThe upgrade stopped at: {text}. {self._put_back()}"
                raise error_for_exit(error.exit_code)(message, error.hint) from None
            except BaseException:
                self._watcher.warn(self._put_back())
                raise
        restarted = {each.instance.port for each in self._restarts}
        self.left += [
            f"The server on port {each.port} is restarted, but its unit runs another onebit. Check its ExecStart."
            for each in outdated.find().servers
            if each.port in restarted
        ]
