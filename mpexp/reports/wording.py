"""The words and numbers that every kind of report shares."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from mpexp.formats.precisions import KERAS_POLICIES

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
NOT_SHOWN = ("epoch", "step", "grad_norm", "loss_scale", "skipped_steps", "learning_rate", "headroom/", "underflow")


def printable(text: object) -> str:
    """Control characters are spelt out: they would steer a terminal, and XML cannot hold them."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def shortened(text: str, width: int) -> str:
    """The result keeps more of the end, where a layer's own name is."""
    head = width // 3
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"


def nearby(source: str) -> str:
    """A path is given from the current folder if it lies there."""
    return source.removeprefix(f"{Path.cwd()}{os.sep}")


def for_a_shell(argument: str) -> str:
    """An argument gets double quotes where they are safe, since the pins inside have single ones."""
    quoted = shlex.quote(argument)
    return quoted if quoted == argument or set(argument) & set('"$`\\!') else f'"{argument}"'


def number(value: float | None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return str(float(value)).replace("nan", "NaN")
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value:.3g}"


def share_text(share: float) -> str:
    """A part is never rounded to none or to all."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def metric_text(name: str, value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return number(value)
    if name in ("step_seconds", "predict_seconds"):
        return f"{number(value * 1000)} ms"
    if name in ("peak_memory_bytes", "weight_bytes"):
        return f"{number(value / 2**20)} MiB"
    return f"{value:.2%}" if name in ("val_accuracy", "top_agreement") else f"{value:.4g}"


def logs_line(logs: Mapping[str, float]) -> str:
    """The line gives the logs of a training's epoch that people ask about."""
    shown = [name for name in logs if not name.startswith(NOT_SHOWN) or (name == "skipped_steps" and logs[name])]
    return ", ".join(f"{name} {logs[name]:.4g}" for name in shown)


def precision_name(policy: str) -> str:
    return "half precision" if policy in KERAS_POLICIES else policy


def marked(subject: str, is_emulated: bool) -> str:
    return f"{subject} (emulated)" if is_emulated else subject


def setting(seed: int, device: str, backend: str | None, execution: str | None) -> str:
    how = ", ".join(filter(None, [backend, execution]))
    return f"seed {seed}, {device} ({how})" if how else f"seed {seed}, {device}"


def pin_phrases(keep_float32: Sequence[str], keep_bfloat16: Sequence[str]) -> list[str]:
    """Each dtype that has pins gets a phrase, such as `norm, head in float32`."""
    kept = {"float32": keep_float32, "bfloat16": keep_bfloat16}
    return [f"{', '.join(pins)} in {dtype}" for dtype, pins in kept.items() if pins]


def pins_text(policy: str, keep_float32: Sequence[str], keep_bfloat16: Sequence[str]) -> str:
    """The text is empty under float32, where a pin changes nothing."""
    return "" if policy == "float32" else " and ".join(pin_phrases(keep_float32, keep_bfloat16))


def with_pins(subject: str, pins: str) -> str:
    return f"{subject} with {pins}" if pins else subject


def apply_command(file: str, folder: str) -> str:
    """Gives the command that applies a patch whose paths start from `folder`."""
    if Path(folder) == Path.cwd():
        return shlex.join(["git", "apply", nearby(file)])
    return shlex.join(["git", "-C", folder, "apply", file])
