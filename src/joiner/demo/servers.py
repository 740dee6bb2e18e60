"""etcd, kube-apiserver, kube-scheduler and kube-controller-manager on loopback, without nodes.

The programs are found on PATH, or else conda-forge's builds are installed into a cache.
"""

import asyncio
import fcntl
import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import httpx2

from joiner.kube import Json
from joiner.model.errors import InputError
from joiner.model.versions import MODELLED, Version

# Programs, and the conda-forge packages that hold them.
CONTROL_PLANE = {"etcd": "etcd"} | dict.fromkeys(
    ("kube-apiserver", "kube-scheduler", "kube-controller-manager"),
    f"kubernetes-server {MODELLED}.*",
)

LOOPBACK = "127.0.0.1"
_START_S = 120.0
_REQUESTS_PER_SECOND = 1000
# Each of these waits for a controller or a kubelet that is not there.
_DISABLED_ADMISSION = "ServiceAccount,StorageObjectInUseProtection"


def find_programs(
    packages: Mapping[str, str], cache: Path, say: Callable[[str], None] = lambda _: None
) -> dict[str, Path]:
    found = {name: Path(path) for name in packages if (path := shutil.which(name))}
    if len(found) == len(packages) and all(map(_is_modelled, found.values())):
        return found
    prefix = cache / "-".join(
        sorted({each.replace(" ", "-").strip(".*") for each in packages.values()})
    )
    try:
        _install_once(sorted(set(packages.values())), prefix, say)
    except ImportError:
        raise _lacking(packages, "`pip install 'joiner[demo]'` lets joiner fetch them") from None
    except Exception as error:  # rattler's errors have no common base
        raise _lacking(packages, f"fetching them from conda-forge failed: {error}") from error
    return {name: prefix / "bin" / name for name in packages}


def _is_modelled(program: Path) -> bool:
    if not program.name.startswith("kube-"):
        return True
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    return Version.parse(said.stdout.removeprefix("Kubernetes ")) == MODELLED


def _lacking(packages: Mapping[str, str], why: str) -> InputError:
    return InputError(f"this needs {', '.join(packages)} (Kubernetes {MODELLED}) on PATH; {why}")


def _install_once(specs: list[str], prefix: Path, say: Callable[[str], None]) -> None:
    done = prefix / "installed"
    if done.exists():
        return
    import rattler

    async def install() -> None:
        downloads = prefix.parent / "conda"
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, downloads / "packages", show_progress=False)

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # processes that start together share one installation
        if not done.exists():
            say(f"fetching {' and '.join(specs)} from conda-forge into {prefix.parent}")
            asyncio.run(install())
            done.touch()


class StartError(Exception):
    """A server stopped, or did not come up in time."""


class Servers:
    """Their files are in `folder`. Leaving the `with` block kills them all: nothing there is
    worth a graceful stop."""

    def __init__(
        self, folder: Path, programs: Mapping[str, Path], *, taint_new_nodes: bool = False
    ) -> None:
        """With `taint_new_nodes`, something must lift the not-ready taint, as in a real cluster."""
        self._disabled = _DISABLED_ADMISSION + ("" if taint_new_nodes else ",TaintNodesByCondition")
        self.kubeconfig = folder / "kubeconfig"
        self.certificate = folder / "apiserver.crt"
        self.token = secrets.token_hex(16)  # an administrator's
        etcd_port, self._peer_port, self._port = _free_ports(3)
        self.etcd_url = f"http://{LOOPBACK}:{etcd_port}"
        self.url = f"https://{LOOPBACK}:{self._port}"
        self._folder, self._programs = folder, programs
        # etcd makes this key for its peers. It serves to sign service account tokens too, so that
        # neither openssl nor a cryptography package is needed.
        self._key = folder / "etcd" / "fixtures" / "peer" / "key.pem"
        self._api_flags: tuple[str, ...] = ()
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in reversed(list(self._running)):
            self.stop(name)

    def log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def start_etcd(self) -> None:
        peer_url = f"https://{LOOPBACK}:{self._peer_port}"
        self._start(
            "etcd",
            f"--data-dir={self._folder / 'etcd'}",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--peer-auto-tls",
            "--unsafe-no-fsync",
        )
        self._wait(lambda: self._key.exists() and "-----END" in self._key.read_text(), "etcd")

    def start_api(self, *flags: str) -> None:
        """Returns when it is ready. After `stop`, it comes back as it was."""
        self._api_flags = flags or self._api_flags
        tokens = self._write("tokens.csv", f"{self.token},admin,admin,system:masters\n")
        self._start(
            "kube-apiserver",
            f"--etcd-servers={self.etcd_url}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={self._port}",
            f"--cert-dir={self._folder}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            f"--disable-admission-plugins={self._disabled}",
            *self._api_flags,
        )
        # The server writes its own certificate, and then that certificate's key.
        self._wait(self.certificate.with_suffix(".key").exists, "the API server's certificate")
        with self.client() as client:
            self._wait(lambda: _is_ready(client), "the API server")
        self._write(self.kubeconfig.name, json.dumps(self._kubeconfig()))

    def start_scheduler(self, *flags: str) -> None:
        self._start_client("kube-scheduler", *flags)

    def start_controllers(self, names: Sequence[str]) -> None:
        self._start_client("kube-controller-manager", f"--controllers={','.join(names)}")

    def stop(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.wait()

    def client(self) -> httpx2.Client:
        return httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.token}"},
            verify=ssl.create_default_context(cafile=self.certificate),
            trust_env=False,
            timeout=60.0,
        )

    def _start_client(self, name: str, *flags: str) -> None:
        self._start(
            name,
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            f"--kube-api-qps={_REQUESTS_PER_SECOND}",
            f"--kube-api-burst={_REQUESTS_PER_SECOND}",
            *flags,
        )

    def _start(self, name: str, *flags: str) -> None:
        # No proxy, kubeconfig or ETCD_ setting of the user's applies. Collecting garbage less
        # often saves CPU time, and these servers hold little.
        env = {"GOGC": "300", "GOMAXPROCS": os.environ.get("GOMAXPROCS", "")}
        with self.log(name).open("ab") as log:
            self._running[name] = subprocess.Popen(
                [self._programs[name], *flags], stdout=log, stderr=log, cwd=self._folder, env=env
            )

    def _wait(self, probe: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _START_S
        while not probe():
            for name, process in self._running.items():
                if process.poll() is not None:
                    raise StartError(f"{name} stopped:\n{self.log(name).read_text()[-2000:]}")
            if time.monotonic() > deadline:
                raise StartError(f"waited {_START_S:.0f} s for {what}")
            time.sleep(0.05)

    def _write(self, name: str, text: str) -> Path:
        path = self._folder / name
        path.touch(mode=0o600)
        path.write_text(text)
        return path

    def _kubeconfig(self) -> Json:
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
            "current-context": "local",
        }


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _is_ready(client: httpx2.Client) -> bool:
    try:
        paths = ("/readyz", "/api/v1/namespaces/default")
        return all(client.get(path).is_success for path in paths)
    except httpx2.TransportError:
        return False
