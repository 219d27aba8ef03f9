"""Makes a clean Debian root, and runs commands and a Dockerfile's steps in it."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

# These tell pip and huggingface_hub how this machine reaches their servers.
NETWORK_VARIABLES = re.compile(
    r"HF_HUB_.*|HF_ENDPOINT|PIP_(CERT|INDEX_URL)|SSL_CERT_.*|(?i:.*_proxy)"
)
# The mounts belong to a namespace of the command's own, so they end with it.
ENTER = """
root=$1 user=$2 && shift 2
mount -t proc proc "$root/proc" && mount --rbind /dev "$root/dev" && mount --rbind /sys "$root/sys"
exec /usr/sbin/chroot --userspec "$user:$user" "$root" "$@"
"""


class DebianRoot:
    def __init__(self, folder):
        self.folder, self.user = folder, "0"
        self.environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
        self.environment |= {k: v for k, v in os.environ.items() if NETWORK_VARIABLES.fullmatch(k)}
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", folder], check=True)
        shutil.copy("/etc/hosts", folder / "etc")
        own_authorities = "usr/local/share/ca-certificates"
        shutil.copytree(Path("/", own_authorities), folder / own_authorities, dirs_exist_ok=True)

    def start(self, *command, isolation=(), **how):
        entering = ["unshare", "--mount", *isolation, "sh", "-ec", ENTER, "sh", self.folder]
        return subprocess.Popen(
            [*entering, self.user, *command], env=self.environment, text=True, **how
        )

    def run(self, script):
        """Runs a shell script, which must succeed, and returns what it printed."""
        process = self.start("sh", "-ec", script, stdout=subprocess.PIPE)
        printed = process.communicate()[0]
        assert process.returncode == 0, printed
        return printed

    def build(self, dockerfile, context):
        """Takes the Dockerfile's steps, and returns its entry point."""
        for step, rest in re.findall(r"^([A-Z]+) (.*)", dockerfile.replace("\\\n", ""), re.M):
            if step == "RUN":
                self.run(rest)
            elif step == "COPY":
                pattern, destination = rest.split()
                for path in context.glob(pattern):
                    shutil.copy(path, self.folder / destination.lstrip("/"))
            elif step == "ENV":
                self.environment.update([rest.split("=", 1)])
            elif step == "USER":
                self.user = rest
                del self.environment["HOME"]
            elif step == "ENTRYPOINT":
                return json.loads(rest)
            else:
                assert step in ("VOLUME", "EXPOSE") or rest == "debian:12-slim", (step, rest)
        raise AssertionError("the Dockerfile has no ENTRYPOINT")
