"""Follows a page of the docs as a reader would, in one shell.

A Python block whose first line is `# NAME.py` is saved under that name. A shell block is run. A
text block shows what the last shell block prints, and `...` in it stands for any text.
"""

import os
import re
import signal
import subprocess
import sysconfig
import time

from launching import free_ports

PORT = re.compile(r"(?<=127\.0\.0\.1)(:|\", )(\d{4})\b")


def blocks_of(page):
    """Returns the language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def with_free_ports(page):
    shown = {port for _, port in PORT.findall(page)}
    free = dict(zip(shown, free_ports(len(shown)), strict=True))
    return PORT.sub(lambda found: f"{found[1]}{free[found[2]]}", page)


def pattern_of(line):
    return ".*".join(r"\s+".join(map(re.escape, part.split())) for part in line.split("..."))


class Shell:
    """A bash that stops at the first failure, as a new user's with no settings of Towline's."""

    def __init__(self, folder):
        self.folder, self.log = folder, folder / "output.log"
        environment = {name: value for name, value in os.environ.items() if "TOWLINE" not in name}
        environment["PATH"] = f"{sysconfig.get_path('scripts')}:{environment['PATH']}"
        environment["XDG_CONFIG_HOME"] = str(folder / "config")
        environment["OMP_NUM_THREADS"] = "1"  # Other tests run on the same cores.
        environment["GLOO_SOCKET_IFNAME"] = "lo"
        with self.log.open("a") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(
                ["bash", "-e"], cwd=folder, env=environment, start_new_session=True, **streams
            )
        self.began = 0

    def output(self):
        return self.log.read_text(errors="replace")

    def run(self, commands):
        self.began = len(self.output())
        (self.folder / "step.sh").write_text(commands)
        self.process.stdin.write(b"source step.sh </dev/null; echo the step has ended\n")
        self.process.stdin.flush()
        self.expect("the step has ended", seconds=500)

    def expect(self, line, seconds=120):
        """Waits for the line, since the last step may have left a program in the background."""
        deadline = time.monotonic() + seconds
        while not re.search(pattern_of(line), printed := self.output()[self.began :]):
            assert self.process.poll() is None, f"the shell failed:\n{printed}"
            assert "Traceback" not in printed, printed
            assert time.monotonic() < deadline, f"nothing printed {line!r}:\n{printed}"
            time.sleep(0.1)

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


def follow(page, folder):
    """Does all that the page says, in the folder, and returns what was printed."""
    shell = Shell(folder)
    try:
        for language, text in blocks_of(with_free_ports(page)):
            if language == "python":
                (folder / re.match(r"# (\w+\.py)\n", text)[1]).write_text(text)
            elif language == "sh":
                shell.run(text)
            else:
                for line in text.splitlines():
                    shell.expect(line)
    finally:
        shell.close()
    return shell.output()
