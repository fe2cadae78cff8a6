import json
from pathlib import Path

from trellis import models


class Pipeline:
    @staticmethod
    def from_pretrained(path):
        loaded = Pipeline()
        loaded.args = json.loads(Path(path, "pipeline.json").read_text())["args"]
        stems = loaded.args.pop("models").items()
        loaded.models = {key: models.from_pretrained(f"{path}/{x}").eval() for key, x in stems}
        return loaded

    def cuda(self):
        for model in self.models.values():
            model.to("cuda")
