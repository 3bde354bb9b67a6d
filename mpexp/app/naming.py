"""The names and params of runs, from a request and its overrides."""

from pathlib import Path

from mpexp.app.request import Request


def variant(overrides: list[str], swept: tuple[str, ...]) -> list[str]:
    named = ("policy", "seed", "model", "operator")
    return [one.lstrip("+") for one in overrides if (key := key_of(one)) in swept and key not in named]


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def run_name(request: Request, policy: str, overrides: list[str]) -> str:
    group = "operator" if request.config.task == "calibrate" else "model"
    subject = request.params.get(group, "")
    if subject == "custom" and (source := request.params.get(f"{group}.source")):
        subject = Path(source).name
    return " ".join([subject, policy, *overrides, f"seed={request.config.seed}"])


def run_params(params: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in params.items() if not key.endswith("._target_")}
