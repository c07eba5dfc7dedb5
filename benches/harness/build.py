"""Builds the programs, all with the lab's release profile."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAB = ROOT / "benches" / "lab"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "bench"
EXAMPLES = {"echo", "proxy", "gateway"}
PRODUCT = "on-ringfence"


def build(programs: set[str]) -> dict[str, Path]:
    """Returns the programs that built. An old binary never stands in for one that did not."""
    built: dict[str, Path] = {}
    # Built apart, so that the features of ringfence's dependencies never change the peers.
    if others := [f"--bin={name}" for name in sorted(programs - EXAMPLES - {PRODUCT})]:
        built |= cargo(LAB, ["--package=load", "--package=peers", *others])
    if PRODUCT in programs:
        built |= cargo(LAB, [f"--package={PRODUCT}"])
    profile = tomllib.loads((LAB / "Cargo.toml").read_text())["profile"]["release"]
    same = [f"--config=profile.release.{key}={json.dumps(value)}" for key, value in profile.items()]
    for name in sorted(programs & EXAMPLES):
        built |= cargo(ROOT, ["--package=ringfence-examples", f"--bin={name}", *same])
    return built


def cargo(workspace: Path, arguments: list[str]) -> dict[str, Path]:
    command = ["cargo", "build", "--release", "--keep-going", f"--target-dir={TARGET}"]
    command += ["--message-format=json-render-diagnostics", *arguments]
    output = subprocess.run(command, cwd=workspace, stdout=subprocess.PIPE, check=False).stdout
    messages = map(json.loads, output.splitlines())
    return {m["target"]["name"]: Path(m["executable"]) for m in messages if m.get("executable")}
