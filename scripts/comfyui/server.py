"""A real ComfyUI server on loopback, with the pack installed as a user would."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scripts.environment import (
    ROOT,
    get_comfyui_directory,
    get_comfyui_options,
    get_frontend_directory,
    get_frontend_version,
    get_package_directory,
)

PACK_DIRECTORY_NAME = "ComfyUI-TFDSR-v1.0"  # not a valid module name, as in most real installs
_PACK_DIRECTORIES = ("nodes", "tfdsr", "web", "workflows")
_START_TIMEOUT_SECONDS = 180
_RUN_TIMEOUT_SECONDS = 1800
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """A context manager that starts and stops a ComfyUI process.

    Args:
        base: The directory for the server's models, inputs, outputs and log.
        options: ComfyUI's arguments. Default: `get_comfyui_options()`.
        port: The loopback port. Default: any free port.
        python: The interpreter that runs ComfyUI. Default: the current one.
    """

    def __init__(
        self,
        base: Path,
        options: Sequence[str] = (),
        port: int = 0,
        python: str | Path = sys.executable,
    ) -> None:
        self._python = python
        self.base_directory, self.log_path = base, base / "server.log"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._options = [
            *("--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(base)),
            *("--database-url", "sqlite:///:memory:", "--disable-api-nodes"),
            *(options or get_comfyui_options()),
        ]

    def __enter__(self) -> Server:
        self._install_pack()
        package_directories = [get_package_directory(get_comfyui_directory())]
        if frontend_version := get_frontend_version():
            frontend_directory = get_frontend_directory(frontend_version)
            if not frontend_directory.is_dir():
                raise FileNotFoundError(
                    f"COMFYUI_FRONTEND is {frontend_version}, but {frontend_directory} does not "
                    "exist. Run this command through scripts/dev.py, which installs it."
                )
            package_directories.insert(0, frontend_directory)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, package_directories))}
        command = [str(self._python), str(get_comfyui_directory() / "main.py"), *self._options]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.base_directory,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()

    def request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with _NO_PROXY_OPENER.open(request, timeout=120) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"ComfyUI rejected {path}: {error.read().decode()}") from None

    def queue(self, prompt: dict[str, Any]) -> str:
        reply = self.request("/prompt", {"prompt": prompt})
        if reply["node_errors"]:
            raise RuntimeError(f"ComfyUI rejected part of the graph: {reply['node_errors']}")
        return str(reply["prompt_id"])

    def wait_for_history(self, prompt_id: str) -> dict[str, Any]:
        """Wait until the prompt succeeds, fails or is interrupted, and return its history entry."""
        deadline = time.monotonic() + _RUN_TIMEOUT_SECONDS
        while not (history := self.request(f"/history/{prompt_id}")):
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Prompt {prompt_id} exceeded {_RUN_TIMEOUT_SECONDS} s. See {self.log_path}."
                )
            time.sleep(0.05)
        return dict(history[prompt_id])

    def wait(self, prompt_id: str) -> dict[str, Any]:
        """Wait until the prompt succeeds, and return the outputs by node id."""
        history = self.wait_for_history(prompt_id)
        status = history["status"]
        if status["status_str"] != "success":
            raise RuntimeError(f"The graph failed: {str(status['messages'][-1])[:4000]}")
        return dict(history["outputs"])

    def run(self, prompt: dict[str, Any]) -> dict[str, Any]:
        return self.wait(self.queue(prompt))

    def get_image_path(self, output: dict[str, Any]) -> Path:
        image = output["images"][0]
        return Path(self.base_directory, image["type"], image["subfolder"], image["filename"])

    def _install_pack(self) -> None:
        pack = self.base_directory / "custom_nodes" / PACK_DIRECTORY_NAME
        shutil.rmtree(pack, ignore_errors=True)
        for directory in _PACK_DIRECTORIES:
            shutil.copytree(ROOT / directory, pack / directory)
        shutil.copy(ROOT / "__init__.py", pack)
        (self.base_directory / "input").mkdir(exist_ok=True)

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("/system_stats")
            except OSError:
                time.sleep(0.2)
            else:
                return
        raise RuntimeError(f"ComfyUI did not start:\n{self.log_path.read_text()}")
