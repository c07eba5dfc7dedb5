"""Builds the programs, all with the lab's release profile.

A program is any binary of the lab or of the examples. It is built with the features that its
manifest requires, so a section compiles only the libraries that its programs use.
"""

import json
import os
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAB = ROOT / "benches" / "lab"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "bench"


def build(programs: set[str]) -> dict[str, Path]:
    """Returns the programs that built. An old binary never stands in for one that did not."""
    profile = tomllib.loads((LAB / "Cargo.toml").read_text())["profile"]["release"]
    same = [f"--config=profile.release.{key}={json.dumps(value)}" for key, value in profile.items()]
    built: dict[str, Path] = {}
    for workspace in (LAB, ROOT):
        (metadata,) = cargo(workspace, "metadata", "--no-deps", "--format-version=1")
        # Built apart, so that the features of ringfence's dependencies never change the peers.
        for package in json.loads(metadata)["packages"]:
            flags = []
            for target in package["targets"]:
                if target["kind"] == ["bin"] and target["name"] in programs:
                    flags.append(f"--bin={target['name']}")
                    flags += [f"--features={name}" for name in target.get("required-features", [])]
            if flags:
                built |= compile_with(workspace, [f"--package={package['name']}", *flags, *same])
    return built


def last_built(programs: set[str]) -> dict[str, Path]:
    """Returns the programs that an earlier build left, whatever has changed since."""
    return {name: path for name in programs if (path := TARGET / "release" / name).exists()}


def compile_with(workspace: Path, flags: list[str]) -> dict[str, Path]:
    command = ["build", "--release", "--keep-going", f"--target-dir={TARGET}", *flags]
    lines = cargo(workspace, *command, "--message-format=json-render-diagnostics")
    messages = map(json.loads, lines)
    return {m["target"]["name"]: Path(m["executable"]) for m in messages if m.get("executable")}


def cargo(workspace: Path, *arguments: str) -> list[bytes]:
    done = subprocess.run(["cargo", *arguments], cwd=workspace, stdout=subprocess.PIPE, check=False)
    return done.stdout.splitlines()
