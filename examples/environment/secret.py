"""An environment that tells its secret only after the model's first reply."""

import re


class Secret:
    def __init__(self, env_config: dict, extras: dict) -> None:
        self.secret = str(extras["secret"])
        self.has_told = False

    def init(self, prompt: list[dict]) -> tuple[list[dict], dict]:
        return prompt, {}

    def step(self, action: str) -> dict:
        if not self.has_told:
            self.has_told = True
            told = {"role": "user", "content": f"Repeat this digit: {self.secret}"}
            return {"observations": [told], "reward": 0.0, "done": False}
        is_right = re.findall(r"\d", action)[:1] == [self.secret]
        return {"observations": [], "reward": float(is_right), "done": True}

    def close(self) -> None:
        pass
