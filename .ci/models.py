"""Counts the models of candle-transformers that compile on `compat`, and compares some with candle.

It fetches the crate, and adds one line to each file. The copy stays under `target/models`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "target/models"
SOURCE = WORK / "patched/src"
LINE = "use shardtensor::compat::{candle, candle_nn};\n"
LEAST = 60
# The items of this helper that are about quantized weights are cut, so it does not count.
HELPER = SOURCE / "models/with_tracing.rs"

# The patched crate cannot name candle itself, so no path in it reaches the real one by chance.
PATCHED = f"""
[package]
name = "patched"
edition = "2021"

[dependencies]
shardtensor.path = {json.dumps(str(ROOT))}
byteorder = "*"
fancy-regex = "*"
num-traits = "*"
rand = "0.9"
rayon = "*"
serde = "*"
serde_json = "*"
serde_plain = "*"
tracing = "*"

[lints.rust]
warnings = "allow"
"""
COMPARISON = f"""
[package]
name = "models"
edition = "2024"

[[bin]]
name = "models"
path = {json.dumps(str(ROOT / "tests/models/main.rs"))}

[dependencies]
shardtensor.path = {json.dumps(str(ROOT))}
patched.path = "patched"
candle-transformers = "=0.11.1"
serde_json = "*"

[workspace]
"""


def cargo(*arguments: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(["cargo", *arguments], cwd=WORK, stdout=subprocess.PIPE, text=True)


def fetch() -> None:
    shutil.rmtree(SOURCE, ignore_errors=True)
    SOURCE.mkdir(parents=True)
    (SOURCE / "lib.rs").touch()
    # With the crate's own profile most dependencies are built already. The rest is not optimized.
    profile = "[profile.dev]" + (ROOT / "Cargo.toml").read_text().split("[profile.dev]")[1]
    crates = ["shardtensor", "patched", "models", "candle-core", "candle-transformers"]
    unoptimized = "\n".join(f"{crate}.opt-level = 0" for crate in crates)
    profile = re.sub("shardtensor.opt-level.*", unoptimized, profile.split("[profile.release")[0])
    (WORK / "Cargo.toml").write_text(COMPARISON + profile)
    (SOURCE.parent / "Cargo.toml").write_text(PATCHED)
    shutil.copy(ROOT / "Cargo.lock", WORK)
    packages = json.loads(cargo("metadata", "--format-version=1").stdout)["packages"]
    (crate,) = (package for package in packages if package["name"] == "candle-transformers")
    shutil.copytree(Path(crate["manifest_path"]).with_name("src"), SOURCE, dirs_exist_ok=True)


def patch(path: Path) -> None:
    text = path.read_text()
    if path == HELPER:
        text = re.sub(r"(?m)^(#.*\n)*\w.* QMatMul {\n(.*\n)*?}\n", "", text)
    # A file's own docs and attributes must stay first.
    start = re.match(r"(\s*(//.*|#!.*|/\*!(?s:.*?)\*/)\n)*", text)
    end = start.end() if start else 0
    path.write_text(text[:end] + LINE + text[end:])


def file_of(span: dict[str, Any]) -> Path:
    return file_of(span["expansion"]["span"]) if span["expansion"] else WORK / span["file_name"]


def failures() -> dict[Path, str]:
    """The first error in each file that has one."""
    build = cargo("build", "--quiet", "--message-format=json")
    found: dict[Path, str] = {}
    for line in build.stdout.splitlines():
        message = json.loads(line).get("message", {})
        for span in message.get("spans", []):
            if message["level"] == "error" and span["is_primary"]:
                found.setdefault(file_of(span), message["message"])
    if build.returncode and not (found and all(SOURCE in path.parents for path in found)):
        sys.exit(f"the build failed outside the models: {found}")
    return found


def main() -> None:
    os.environ.setdefault("CARGO_TARGET_DIR", str(ROOT / "target"))
    fetch()
    files = (SOURCE / "models").rglob("*.rs")
    models = {path for path in files if re.search(r"\bTensor\b", path.read_text())}
    for path in SOURCE.rglob("*.rs"):
        patch(path)
    # A file that fails is emptied, and the files that need it fail in the next round.
    failed: dict[Path, str] = {}
    while found := failures():
        if again := found.keys() & failed.keys():
            sys.exit(f"emptied files still fail: {again}")
        for path in found:
            path.write_text("".join(re.findall(r"(?m)^(?:pub )?mod \w+;\n", path.read_text())))
        failed |= found
    for path in sorted(models & failed.keys()):
        print(f"{path.relative_to(SOURCE)}: {failed[path]}")
    count = len(models - failed.keys() - {HELPER})
    print(f"{count} of the {len(models)} files that use Tensor compile", flush=True)
    if count < LEAST:
        sys.exit(f"that is fewer than {LEAST}")
    sys.exit(subprocess.run(["cargo", "run", "--quiet"], cwd=WORK).returncode)


if __name__ == "__main__":
    main()
